// The whole run against clock time and step number. What is zoomed in on is the chosen stretch.

const OFF_SCALE_FACTOR = 4; // A step this many times as long as the usual ones would flatten them.
const APART = "a step with ops, of another kind, or cut short";

class HistoryView {
  // The clock times that are shown, or null for the whole run.
  zoomed = null;
  // The point that a key or a tap has chosen.
  chosen = null;

  constructor(section) {
    this.section = section;
    this.scale = find("select", section);
    this.scale.onchange = () => this.draw();
    this.showStretch = stretchView(find("#stretch"));
    this.heatMap = new HeatMap(find("#heat-map"));
    const [ink, hidden] = [() => themeColor("ink"), { stroke: "transparent", width: 1 }];
    const xAxes = [
      { size: 22, space: 96, values: (_, ticks) => ticks.map((time) => this.timeLabel(time)) },
      { size: 18, space: 96, gap: 0, values: (_, ticks) => this.stepLabels(ticks) },
    ];
    const rings = { paths: () => null, stroke: () => themeColor("dim"), points: { show: true, size: 7, width: 1.2, fill: "transparent" } };
    this.times = new Chart(find("#times"), {
      height: 250,
      isClock: true,
      xAxes,
      showY: duration,
      series: [hidden, hidden, { stroke: colorOf("input") }, { stroke: colorOf("gpu") }, { stroke: ink }, rings],
      between: [{ series: [1, 2], fill: "#88888855" }],
      decorate: (pen) => this.drawOffScale(pen),
    });
    const peakSeries = [{ stroke: ink }, { stroke: colorOf("gpu") }];
    this.peaks = new Chart(find("#peaks .chart"), { height: 140, isClock: true, xAxes, showY: bytes, series: peakSeries });
    this.tooltips = [this.times, this.peaks].map((chart) => this.addPointer(chart));
    addActions(section, find("#times"), {
      previous: () => this.move(-1),
      next: () => this.move(1),
      zoomIn: () => this.zoomBy(0.5),
      zoomOut: () => this.zoomBy(2),
      earlier: () => this.zoomTo(...this.range.map((time) => time - this.span / 3)),
      later: () => this.zoomTo(...this.range.map((time) => time + this.span / 3)),
      whole: () => this.zoomTo(...this.whole),
    });
    redrawOnChange(() => this.draw());
  }

  addPointer(chart) {
    const select = (from, to) => chart.plot.setSelect({ left: Math.min(from, to), width: Math.abs(to - from), top: 0, height: chart.area.clientHeight });
    addGestures(chart.area, {
      tap: (x) => this.history && this.choose(this.pointNear(chart.xAt(x))),
      drag: select,
      drop: (from, to) => {
        select(0, 0);
        if (from !== to) this.zoomTo(chart.xAt(Math.min(from, to)), chart.xAt(Math.max(from, to)));
      },
    });
    chart.area.addEventListener("dblclick", () => this.zoomTo(...this.whole));
    return addTooltip(chart.area, (x) => this.history && this.describe(this.pointNear(chart.xAt(x)), chart.xAt(x)));
  }

  show(contents) {
    if (contents.history?.time.length < this.history?.time.length) this.chosen = null; // Points have been merged.
    [this.contents, this.history] = [contents, contents.history];
    this.section.hidden = !this.history && !contents.is_live;
    this.draw();
  }

  get whole() {
    const [start, end] = this.history ? [this.history.time[0], this.history.end] : [Date.now() - 60_000, Date.now()];
    return [start, Math.max(end, start + 0.01)];
  }

  get range() {
    return this.zoomed ?? this.whole;
  }

  get span() {
    return this.range[1] - this.range[0];
  }

  zoomTo(from, to) {
    if (!this.history) return;
    const [start, end] = this.whole;
    const span = clamp(to - from, 0.01, end - start);
    from = clamp(from, start, end - span);
    this.zoomed = span < end - start ? [from, from + span] : null;
    this.draw();
  }

  zoomBy(factor) {
    const around = this.chosen === null ? this.range[0] + this.span / 2 : this.history.time[this.chosen];
    this.zoomTo(around - (this.span * factor) / 2, around + (this.span * factor) / 2);
  }

  // A mark with no length, such as one slow step, gets the few points around it.
  lookAt({ from, to }) {
    const { time, end } = this.history;
    const [first, last] = [indexAt(time, from), indexAt(time, to)];
    if (last - first > 2) this.zoomTo(from, to);
    else this.zoomTo(time[Math.max(first - 2, 0)], Math.max(to, time[last + 3] ?? end));
    this.section.scrollIntoView();
    find("#times").focus({ preventScroll: true });
  }

  // Several points can share a pixel. The pointer then gets the slowest, which is the one that can be seen.
  pointNear(time) {
    const times = this.history.time;
    const reach = (2 * this.span) / this.times.area.clientWidth;
    const close = [...times.keys()].filter((point) => Math.abs(times[point] - time) <= reach);
    return close.reduce((best, point) => (this.highOf(point) > this.highOf(best) ? point : best), indexAt(times, time));
  }

  highOf(point) {
    return Math.max(this.history.most[point] ?? 0, this.history.apart[point] ?? 0);
  }

  // The first and the last point in view.
  get points() {
    const { time } = this.history;
    const last = indexAt(time, this.range[1]);
    const first = time.findIndex((each) => each >= this.range[0]);
    return [first < 0 ? last : Math.min(first, last), last];
  }

  move(by) {
    if (this.history) this.choose(clamp(this.chosen === null ? this.points[0] : this.chosen + by, 0, this.history.time.length - 1));
  }

  choose(point) {
    const time = this.history.time[point];
    this.chosen = point;
    showReading(this.section, this.describe(point, time));
    if (time < this.range[0] || time > this.range[1]) this.zoomTo(time - this.span / 2, time + this.span / 2);
    else this.draw();
  }

  describe(point, pointedAt) {
    const { first, last, time, mean, least, most, apart, gpu, parts, device_peak: devicePeak, host_peak: hostPeak } = this.history;
    const known = (entries, show) => entries.filter(([, column]) => column[point]).map(([name, column]) => `${name} ${show(column[point])}`).join(", ");
    const steps = first[point] === last[point] ? `step ${count(first[point])}` : `steps ${count(first[point])} to ${count(last[point])}`;
    const reach = this.span / 200;
    return [
      `${steps}, ${clockTime(time[point])}`,
      known(least[point] === most[point] ? [["step time", mean]] : [["mean", mean], ["least", least], ["most", most]], duration),
      known([[APART, apart]], duration),
      known([...parts, ["on the GPU", gpu]], duration),
      known([["GPU memory", devicePeak], ["host memory", hostPeak]], bytes),
      ...this.marks.filter(({ from, to }) => from - reach <= pointedAt && pointedAt <= to + reach).slice(0, 4).map(({ text }) => text),
    ].filter(Boolean);
  }

  timeLabel(time) {
    if (this.span > 24 * 3600_000) return clockTime(time).slice(0, -3);
    return this.span < 12_000 ? `${timeOfDay(time)}.${String(Math.floor(time % 1000)).padStart(3, "0")}` : timeOfDay(time);
  }

  stepLabels(ticks) {
    const steps = ticks.map((time) => this.history?.first[indexAt(this.history.time, time)]);
    return steps.map((step, index) => (step === undefined || step === steps[index - 1] ? "" : `step ${count(step)}`));
  }

  // A triangle at the top edge for each point above it, and the true time of the longest.
  drawOffScale(pen) {
    if (!this.offScale?.length) return;
    const [size, top] = [4 * devicePixelRatio, this.times.plot.bbox.top];
    const xOf = (point) => this.times.pixelOf(this.history.time[point]);
    const labelled = [];
    pen.save();
    Object.assign(pen, { fillStyle: themeColor("ink"), font: `${11 * devicePixelRatio}px system-ui, sans-serif`, textAlign: "center", textBaseline: "bottom" });
    for (const point of this.offScale) {
      pen.fill(new Path2D(`M${xOf(point)},${top - size / 2} l${size},${2 * size} h${-2 * size} z`));
      if (labelled.every((x) => Math.abs(x - xOf(point)) > 14 * size)) {
        labelled.push(xOf(point));
        pen.fillText(duration(this.highOf(point)), xOf(point), top - size / 2);
      }
    }
    pen.restore();
  }

  draw() {
    if (this.section.hidden) return;
    if (!this.history) {
      this.times.show([this.whole, ...Array(6).fill([null, null])], this.whole, 1e9);
      render(find(":scope > .hint", this.section), "No step has finished yet.");
      return;
    }
    this.marks = marksOf(this.contents);
    for (const chart of [this.times, this.peaks]) {
      [chart.bands, chart.chosenX] = [this.marks, this.chosen === null ? null : this.history.time[this.chosen]];
    }
    this.drawTimes();
    this.drawPeaks();
    this.listMarks();
    this.showStretch(this.history, this.zoomed && this.points);
    this.heatMap.show(this.history, this.range);
    this.tooltips.forEach((update) => update());
  }

  // The columns of a chart. A point's value lasts until the next point, so the last one needs another after it.
  untilEnd(...columns) {
    return [[...this.history.time, this.whole[1]], ...columns.map((column) => [...column, column.at(-1)])];
  }

  drawTimes() {
    const { time, first, last, most, least, mean, gpu, apart, parts } = this.history;
    const [from, to] = this.points;
    const inView = [...time.keys()].slice(from, to + 1);
    const highest = largest(inView.map((point) => Math.max(this.highOf(point), gpu[point] ?? 0)));
    const usual = quantile(mean.slice(from, to + 1), 0.9) || highest;
    const limit = this.scale.value === "usual" ? OFF_SCALE_FACTOR * usual : Infinity;
    const fitting = inView.map((point) => [most[point], mean[point], apart[point], gpu[point]].filter((value) => value <= limit));
    const top = 1.12 * largest(fitting.flat());
    this.offScale = inView.filter((point) => this.highOf(point) > top).sort((a, b) => this.highOf(b) - this.highOf(a));
    const input = parts.find(([name]) => name === "input wait")?.[1] ?? time.map(() => null);
    this.times.show([...this.untilEnd(most, least, input, gpu, mean), [...apart, null]], this.range, top);

    const lines = [["step time", "var(--ink)", mean], ["on the GPU", colorOf("gpu"), gpu], ["input wait", colorOf("input"), input]];
    render(find(".legend", this.section), legendItems(lines.filter(([, , column]) => isAnyKnown(column))), isAnyKnown(apart) && `\u25cb ${APART}`);
    const stepsInPoint = largest(inView.map((point) => last[point] - first[point] + 1));
    render(find(":scope > .hint", this.section), prose([
      "Drag over a stretch to compare it with the rest of the run.",
      stepsInPoint > 1 && `A point is the mean of up to ${count(stepsInPoint)} steps, and the band spans them all.`,
      this.offScale.length > 0 && `\u25b2 marks steps that are off the scale; the slowest took ${duration(this.highOf(this.offScale[0]))}.`,
    ].filter(Boolean).join(" ")));
  }

  drawPeaks() {
    const { host_peak: host, device_peak: device } = this.history;
    const lines = [["resident on the host", "var(--ink)", host], ["on the GPU", colorOf("gpu"), device]].filter(([, , column]) => isAnyKnown(column));
    find("#peaks").hidden = !lines.length;
    if (!lines.length) return;
    this.peaks.show(this.untilEnd(host, device), this.range, 1.1 * Math.max(largest(host), largest(device)));
    render(find("#peaks .legend"), legendItems(lines));
  }

  // A button for each kind of mark, which goes to the next mark of that kind.
  listMarks() {
    const buttons = [...Map.groupBy(this.marks, ({ kind }) => kind)].map(([kind, own]) => {
      const onclick = () => {
        const inOrder = own.toSorted((a, b) => a.from - b.from);
        const next = inOrder.find(({ from }) => kind === this.visited?.kind && from > this.visited.from);
        this.visited = next ?? inOrder[0];
        this.lookAt(this.visited);
      };
      return colored(element("button", { className: "plain", title: "Go to the next", onclick }, `${kind} (${count(own.length)})`), own[0].color);
    });
    render(find(".marks", this.section), buttons);
  }
}
