// One step of a few ranks, with a track for each thread and stream.

const SLICE_HEIGHT = 16;
const DEEPEST_SLICE = 12;
const COLLECTIVE_KERNEL = /(?<![a-z])[nr]ccl/i;

// About `wanted` round numbers from `low` to `high`.
function roundNumbers(low, high, wanted) {
  const rough = Math.max((high - low) / Math.max(wanted, 1), 1);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, index) => (first + index) * step);
}

// What a slice's color stands for, or "" if nothing is known of it.
function meaningOf(track, name, phase) {
  if (track.kind === "step") return name.startsWith("step ") ? "steps" : name;
  if (track.kind === "gpu" && COLLECTIVE_KERNEL.test(name)) return "communication";
  return track.kind === "wait" ? "waiting for the GPU" : spaced(phase);
}

// A row is one depth of one track. Its slices are in order of time.
function rowsOf(step) {
  const hasPhases = step.tracks.some(({ kind }) => kind === "phase");
  return step.tracks.flatMap((track) => {
    const [rows, openEnds] = [[], []];
    track.start.forEach((start, index) => {
      const [end, name] = [start + track.length[index], step.texts[track.name[index]]];
      while (openEnds.length && openEnds.at(-1) <= start) openEnds.pop();
      const depth = Math.min(openEnds.push(end) - 1, DEEPEST_SLICE);
      const meaning = meaningOf(track, name, step.phases[track.phase[index]]);
      const color = colorOf(meaning || (hasPhases ? "other" : name));
      rows[depth] ??= { track, depth, slices: [] };
      rows[depth].slices.push({ row: rows[depth], start, end, name, meaning, color, node: step.texts[track.node[index]] });
    });
    return rows;
  });
}

class Timeline {
  // The slice that a key or a tap has chosen.
  chosen = null;

  constructor(section) {
    this.section = section;
    this.canvas = find("canvas", section);
    this.addPointer();
    this.updateTooltip = addTooltip(this.canvas, (x, y) => this.describe(this.sliceAt(x, y)));
    const go = (next) => () => this.choose(this.chosen ? next(this.chosen) : this.rows[0].slices[0]);
    const along = (by) => go((slice) => slice.row.slices[slice.row.slices.indexOf(slice) + by]);
    const across = (by) => go((slice) => {
      const slices = this.rows[this.rows.indexOf(slice.row) + by]?.slices;
      return slices?.find(({ end }) => end > slice.start) ?? slices?.at(-1);
    });
    const middle = () => (this.chosen ? this.chosen.start + this.chosen.end : this.from + this.to) / 2;
    addActions(section, this.canvas, {
      previous: along(-1),
      next: along(1),
      up: across(-1),
      down: across(1),
      zoomIn: () => this.zoom(middle(), 0.5),
      zoomOut: () => this.zoom(middle(), 2),
      earlier: () => this.view(this.from - this.span / 5, this.span),
      later: () => this.view(this.from + this.span / 5, this.span),
      whole: () => this.view(this.whole[0], Infinity),
    });
    find(".perfetto", section).onclick = () => openInPerfetto(this.step, (message) => showReading(section, [message]));
    find(".download", section).onclick = () => downloadStep(this.step);
    redrawOnChange(() => this.step && this.draw());
  }

  addPointer() {
    let grabbed = null;
    addGestures(this.canvas, {
      tap: (x, y) => this.choose(this.sliceAt(x, y)),
      drag: (startX, x) => {
        grabbed ??= this.timeAt(startX);
        this.view(this.from + grabbed - this.timeAt(x), this.span);
      },
      drop: () => { grabbed = null; },
    });
    this.canvas.onwheel = (event) => {
      if (!event.ctrlKey && document.activeElement !== this.canvas) return; // Until it is clicked, the page scrolls.
      event.preventDefault();
      this.zoom(this.timeAt(event.offsetX), 1.003 ** event.deltaY);
    };
    this.canvas.ondblclick = (event) => {
      const slice = this.sliceAt(event.offsetX, event.offsetY);
      if (slice) this.view(slice.start - 0.05 * (slice.end - slice.start), 1.1 * (slice.end - slice.start));
    };
  }

  show(step) {
    [this.step, this.rows, this.chosen] = [step, rowsOf(step), null];
    const slices = this.rows.flatMap((row) => row.slices);
    this.whole = [-largest(slices.map(({ start }) => -start)), largest(slices.map(({ end }) => end)) || 1];
    const meanings = [...new Set(slices.map(({ meaning }) => meaning))].filter(Boolean);
    render(find(".legend", this.section), legendItems(meanings.map((name) => [name, colorOf(name)])));
    render(find(".hint", this.section), [
      "Click it, then scroll to zoom. Drag to move. Double-click a slice to fill the view. The arrows reach every slice.",
      !step.shares_a_clock && " The ranks' clocks disagree, so each rank is drawn from its own start.",
      step.left_out > 0 && ` ${count(step.left_out)} short slices are not in this page, so a gap may not be idle time; stepstats export has them all.`,
    ]);
    showReading(this.section, null);
    this.view(this.whole[0], Infinity);
  }

  get span() {
    return this.to - this.from;
  }

  // On a narrow screen, a track's label is above it instead of beside it.
  get labelWidth() {
    return this.canvas.clientWidth < 600 ? 0 : 180;
  }

  get width() {
    return Math.max(this.canvas.clientWidth - this.labelWidth, 1);
  }

  xOf(time) {
    return this.labelWidth + ((time - this.from) / this.span) * this.width;
  }

  timeAt(x) {
    return this.from + ((x - this.labelWidth) / this.width) * this.span;
  }

  view(start, length) {
    const span = Math.min(Math.max(length, 100), this.whole[1] - this.whole[0]);
    this.from = clamp(start, this.whole[0], this.whole[1] - span);
    this.to = this.from + span;
    this.draw();
  }

  zoom(around, factor) {
    this.view(around - (around - this.from) * factor, this.span * factor);
  }

  sliceAt(x, y) {
    const slices = this.rows.find(({ top }) => top <= y && y < top + SLICE_HEIGHT)?.slices;
    if (!slices || x < this.labelWidth) return null;
    const time = this.timeAt(x);
    const within = (slack) => slices.find(({ start, end }) => start - slack <= time && time <= end + slack);
    return within(0) ?? within((4 * this.span) / this.width);
  }

  describe(slice) {
    return slice && [
      slice.name,
      `${duration(slice.end - slice.start)}, from ${duration(slice.start)}`,
      slice.node && `in ${slice.node}`,
      [slice.row.track.rank, slice.row.track.label, ["node", "gpu"].includes(slice.row.track.kind) && slice.meaning].filter(Boolean).join(", "),
    ].filter(Boolean);
  }

  choose(slice) {
    if (!slice) return;
    this.chosen = slice;
    showReading(this.section, this.describe(slice));
    const isInView = slice.end >= this.from && slice.start <= this.to;
    this.view(isInView ? this.from : slice.start - this.span / 2, this.span);
  }

  // Gives each row its `top`, and returns the height of them all.
  layOut() {
    let top = 16;
    this.rows.forEach((row, index) => {
      const isNewRank = index > 0 && row.track.rank !== this.rows[index - 1].track.rank;
      if (!row.depth) top += (this.labelWidth ? 4 : 16) + (isNewRank ? 10 : 0);
      row.top = top;
      top += SLICE_HEIGHT;
    });
    return top + 2;
  }

  draw() {
    const height = this.layOut();
    const pen = penFor(this.canvas, height);
    const [dim, line] = [themeColor("dim"), themeColor("line")];
    const marks = roundNumbers(this.from, this.to, this.width / 90);
    // Far into a step and closely zoomed, three digits would make every mark read the same.
    const isClose = Math.abs(this.from) > 20 * this.span;
    marks.forEach((time, index) => {
      pen.fillStyle = line;
      pen.fillRect(this.xOf(time), 4, 1, height);
      pen.fillStyle = dim;
      const label = isClose && index ? `+${duration(time - marks[0])}` : duration(time);
      if (this.xOf(time) + 45 < this.canvas.clientWidth) pen.fillText(label, this.xOf(time) + 3, 12);
    });
    for (const row of this.rows) {
      pen.fillStyle = dim;
      const label = `${row.track.rank} ${row.track.label.slice(-32)}`.trim();
      if (!row.depth) pen.fillText(label, 0, row.top + (this.labelWidth ? 11.5 : -3), (this.labelWidth || this.width) - 8);
      this.drawRow(pen, row);
    }
    if (this.chosen) {
      const [left, right] = [Math.max(this.xOf(this.chosen.start), this.labelWidth), this.xOf(this.chosen.end)];
      [pen.strokeStyle, pen.lineWidth] = [themeColor("ink"), 2];
      if (right >= left) pen.strokeRect(left, this.chosen.row.top, Math.max(right - left, 2), SLICE_HEIGHT - 1);
    }
    find("output", this.section).textContent = `${duration(this.span)} shown`;
    this.updateTooltip();
  }

  drawRow(pen, { track, slices, top }) {
    const [edge, canvasWidth] = [this.labelWidth, this.canvas.clientWidth];
    const scale = this.width / this.span;
    let reached = 0; // Many slices share a pixel, and one of them is enough.
    for (const { start, end, name, color } of slices) {
      const [left, right] = [Math.max(edge + (start - this.from) * scale, edge), Math.min(edge + (end - this.from) * scale, canvasWidth)];
      if (right < left || right < reached) continue;
      const size = right - left > 4 ? right - left - 1 : Math.max(right - left, 0.75);
      reached = left + size;
      pen.fillStyle = color;
      pen.fillRect(left, top, size, SLICE_HEIGHT - 1);
      if (size > 28) {
        const letters = Math.floor((size - 5) / 6.2);
        const label = track.kind === "node" && name.length > letters ? name.split("/").at(-1) : name.replace(/^void /, "");
        pen.fillStyle = "#111111";
        pen.fillText(label.slice(0, letters), left + 3, top + 11.5, size - 4);
      }
    }
  }
}
