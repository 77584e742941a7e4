
// The tree of nodes. A frame's width is its time, and its colors say how much of that is forward and backward.
function showFlame(section, { rows, whole, left_out: leftOut, of }) {
  const [ROW, MAX_DEPTH, THINNEST] = [22, 40, 0.001];
  const root = { name: `all of ${of}`, times: whole, children: [], parent: null };
  const open = [root];
  for (const [depth, name, ...times] of rows) {
    const node = { name, times, children: [], parent: open[depth] };
    node.parent.children.push(node);
    open[depth + 1] = node;
  }
  const ancestry = (node) => {
    const line = [];
    for (; node; node = node.parent) line.push(node);
    return line.reverse();
  };
  const clocks = [["GPU time", 0], ["Host time", 3]].filter(([, at]) => root.children.some((node) => node.times[at]));
  if (!clocks.length) return;
  section.hidden = false;

  const [frames, search] = [find(".frames", section), find("input", section)];
  const hasPhases = rows.some((row) => row[3] || row[4] || row[6] || row[7]);
  let [at, focus] = [0, root];
  const time = (node) => node.times[at] ?? 0;
  const path = (node) => ancestry(node).slice(1).map(({ name }) => name).join("/");

  function frame(node, level, left, width, className = "") {
    const wanted = search.value.toLowerCase();
    const made = element("button", width > 0.015 ? node.name : "", { node, className, ariaLabel: node.name, tabIndex: width > 0.02 ? 0 : -1 });
    made.classList.toggle("unmatched", !path(node).toLowerCase().includes(wanted));
    const [forward, backward] = [1, 2].map((offset) => (100 * node.times[at + offset]) / time(node));
    const stops = `${COLORS.get("forward")} ${forward}%, ${COLORS.get("backward")} 0 ${forward + backward}%, #cfd3da 0`;
    const background = hasPhases || node === root ? `linear-gradient(90deg, ${stops})` : nameColor(node.name);
    Object.assign(made.style, { top: `${level * ROW}px`, left: `${100 * left}%`, width: `${100 * width}%`, background });
    made.onclick = () => { focus = node; draw(); };
    frames.append(made);
  }

  function draw() {
    frames.replaceChildren();
    const outer = ancestry(focus).slice(0, -1).slice(-MAX_DEPTH);
    outer.forEach((node, level) => frame(node, level, 0, 1, "outer"));
    let deepest = 0;
    for (const pending = [[focus, outer.length, 0]]; pending.length;) {
      let [node, level, left] = pending.pop();
      frame(node, level, left, time(node) / time(focus));
      deepest = Math.max(deepest, level);
      for (const child of level < outer.length + MAX_DEPTH ? node.children.toSorted((a, b) => time(b) - time(a)) : []) {
        if (time(child) / time(focus) >= THINNEST) pending.push([child, level + 1, left]);
        left += time(child) / time(focus);
      }
    }
    frames.style.height = `${(deepest + 1) * ROW}px`;
  }

  tooltip(frames, ({ target: { node } }) => node && [
    path(node) || node.name,
    `${duration(time(node))}, ${percent(time(node) / time(root))} of ${of}`,
    ...["forward", "backward"].flatMap((phase, index) => (node.times[at + 1 + index] ? `${phase} ${duration(node.times[at + 1 + index])}` : [])),
  ].join("\n"));
  search.oninput = draw;
  choices(section, clocks.map(([label]) => label), (index) => {
    at = clocks[index][1];
    focus = time(focus) ? focus : root;
    draw();
  });
  legend(section, hasPhases ? [["forward", COLORS.get("forward")], ["backward", COLORS.get("backward")], ["other", "#cfd3da"]] : []);
  find(".hint", section).textContent = "Click a frame to zoom in, and one above it to zoom out."
    + (leftOut ? ` ${count(leftOut)} lighter nodes are not in this page; their time is in their parents'.` : "");
}
