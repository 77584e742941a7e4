
// One step, with a track for each thread and stream. Returns the function that draws it again.
function showTimeline(section, steps) {
  const [LABELS, AXIS, ROW, GAP, MAX_DEPTH] = [170, 20, 16, 5, 12];
  const canvas = find("canvas", section);
  const pen = canvas.getContext("2d");
  let step, whole, from, to, drag;
  const width = () => Math.max(canvas.clientWidth - LABELS, 1);
  const x = (time) => LABELS + ((time - from) / (to - from)) * width();
  const timeAt = (event) => from + ((event.offsetX - LABELS) / width()) * (to - from);

  function colorName(track, index) {
    if (track.kind === "gpu" && /(?<![a-z])[nr]ccl/i.test(step.texts[track.name[index]])) return "communication";
    return track.kind === "wait" ? "wait" : step.phases[track.phase[index]];
  }

  function layOut() {
    let top = AXIS;
    whole = [0, 1];
    step.hasPhases = step.tracks.some(({ kind }) => kind === "phase");
    for (const track of step.tracks) {
      const ends = [];
      track.depth = track.start.map((start, index) => {
        while (ends.length && ends.at(-1) <= start) ends.pop();
        whole = [Math.min(whole[0], start), Math.max(whole[1], start + track.length[index])];
        return Math.min(ends.push(start + track.length[index]) - 1, MAX_DEPTH);
      });
      track.top = top;
      top += (largest(track.depth) + 1) * ROW + GAP;
    }
    canvas.style.height = `${top}px`;
  }

  function drawTrack(track) {
    const reached = []; // By depth. Many slices share a pixel, and one of them is enough.
    track.start.forEach((start, index) => {
      const [left, right] = [Math.max(x(start), LABELS), Math.min(x(start + track.length[index]), canvas.clientWidth)];
      const depth = track.depth[index];
      if (right < left || right < reached[depth]) return;
      const size = Math.max(right - left - (right - left > 4), 0.75);
      reached[depth] = left + size;
      pen.fillStyle = COLORS.get(colorName(track, index)) ?? (step.hasPhases || track.kind === "step" ? GREY : nameColor(step.texts[track.name[index]]));
      pen.fillRect(left, track.top + depth * ROW, size, ROW - 1);
      if (size > 28) {
        const [name, room] = [step.texts[track.name[index]].replace(/^void /, ""), Math.floor((size - 5) / 6.2)];
        const label = track.kind === "node" && name.length > room ? name.split("/").at(-1) : name;
        pen.fillStyle = "#111";
        pen.fillText(label.slice(0, room), left + 3, track.top + depth * ROW + 11.5, size - 4);
      }
    });
  }

  function draw() {
    [canvas.width, canvas.height] = [canvas.clientWidth * devicePixelRatio, canvas.clientHeight * devicePixelRatio];
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = "11px system-ui, sans-serif";
    const dim = getComputedStyle(find("output", section)).color;
    const marks = ticks(from, to, width() / 90);
    // Far into a step and closely zoomed, three digits would make every mark read the same.
    const isClose = Math.abs(from) > 20 * (to - from);
    marks.forEach((time, index) => {
      pen.fillStyle = "#8883";
      pen.fillRect(x(time), 4, 1, canvas.clientHeight);
      pen.fillStyle = dim;
      const label = isClose && index ? `+${duration(time - marks[0])}` : duration(time);
      if (x(time) + 45 < canvas.clientWidth) pen.fillText(label, x(time) + 3, 12);
    });
    for (const track of step.tracks) {
      pen.fillStyle = dim;
      pen.fillText(track.label.slice(-36), 0, track.top + 11.5, LABELS - 8);
      drawTrack(track);
    }
    find("output", section).textContent = `${duration(to - from)} shown`;
  }

  function view(start, length) {
    length = Math.min(Math.max(length, 100), whole[1] - whole[0]);
    from = Math.min(Math.max(start, whole[0]), whole[1] - length);
    to = from + length;
    draw();
  }

  const zoom = (around, factor) => view(around - (around - from) * factor, (to - from) * factor);
  const showAll = () => view(whole[0], Infinity);

  function sliceAt(event) {
    const track = step.tracks.findLast(({ top }) => top <= event.offsetY);
    if (!track || event.offsetX < LABELS) return [];
    const [depth, time] = [Math.floor((event.offsetY - track.top) / ROW), timeAt(event)];
    for (const slack of [0, (2 * (to - from)) / width()]) {
      const index = track.start.findIndex((start, index) => (
        track.depth[index] === depth && start - slack <= time && time <= start + track.length[index] + slack));
      if (index >= 0) return [track, index];
    }
    return [];
  }

  tooltip(canvas, (event) => {
    if (event.buttons && drag) return view(from + drag - timeAt(event), to - from);
    const [track, index] = sliceAt(event);
    return track && [
      step.texts[track.name[index]],
      `${duration(track.length[index])}, from ${duration(track.start[index])}`,
      track.node[index] && `in ${step.texts[track.node[index]]}`,
      track.kind !== "phase" && spaced(step.phases[track.phase[index]]),
    ].filter(Boolean).join("\n");
  });
  canvas.onpointerdown = (event) => { drag = timeAt(event); canvas.setPointerCapture(event.pointerId); };
  canvas.onpointerup = () => { drag = null; };
  canvas.onwheel = (event) => {
    // Until it is clicked, the wheel scrolls the page past it.
    if (!event.ctrlKey && document.activeElement !== canvas) return;
    event.preventDefault();
    zoom(timeAt(event), 1.003 ** event.deltaY);
  };
  canvas.ondblclick = (event) => {
    const [track, index] = sliceAt(event);
    if (track) view(track.start[index] - 0.05 * track.length[index], 1.1 * track.length[index]);
  };
  canvas.onkeydown = (event) => {
    const [factor, shift] = [{ w: 0.7, "+": 0.7, s: 1.4, "-": 1.4 }[event.key], { a: -1, ArrowLeft: -1, d: 1, ArrowRight: 1 }[event.key]];
    if (factor && !event.ctrlKey) zoom((from + to) / 2, factor);
    if (shift) view(from + 0.2 * shift * (to - from), to - from);
  };
  find("button", section).onclick = showAll;

  choices(section, steps.map(({ label }) => label), (index) => {
    step = steps[index];
    layOut();
    showAll();
    const used = new Set(step.tracks.flatMap((track) => track.start.map((_, index) => colorName(track, index))));
    legend(section, [...COLORS].filter(([name]) => used.has(name)));
    find(".hint", section).textContent = "Click it, then scroll or press W and S to zoom. Drag to move. Double-click a slice to fill the view."
      + (step.left_out ? ` ${count(step.left_out)} short slices are not in this page, so a gap may not be idle time; stepstats export has them all.` : "");
  });
  return draw;
}
