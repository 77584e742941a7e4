
const report = JSON.parse(find("#data").textContent);
const isAny = (values) => values?.some((value) => value != null) ?? false;

function showOverview() {
  document.title = report.title ? `${report.title} - stepstats` : "stepstats";
  find("#title").textContent = report.title;
  find("#verdict").textContent = report.verdict;
  find("#overview h2").textContent = report.split.length ? `A mean step, on the ${report.split_of === "gpu" ? "GPU" : "host"}` : "";
  stackedBar(find("#overview"), report.split, duration);
  find("#advice ol").append(...report.advice.map(({ title, saving_ns: saving, evidence, remedy }) => {
    const item = element("li");
    item.append(
      element("strong", title),
      element("span", saving == null ? "" : ` could save up to ${duration(saving)} a step`, { className: "dim" }),
      element("p", evidence),
      element("p", remedy, { className: "dim" }),
    );
    return item;
  }));
  find("#figures dl").append(...report.facts.flatMap(([label, value]) => [element("dt", label), element("dd", value)]));
  find("#notes ul").append(...report.notes.map((note) => element("li", note)));
}

// Each of `lines` is a label, a color and values. `band` is the least and the most, and `marks` are off the scale.
function chartBySteps(section, lines, show, band = null, marks = null) {
  const { first, width } = report.steps;
  const svg = find("svg", section);
  lines = lines.filter(([, , values]) => isAny(values));
  const highs = first.map((_, index) => largest([band?.[1][index], ...lines.map(([, , values]) => values[index])]));
  // A first step that compiles for a minute would flatten all the others.
  const usual = highs.toSorted((a, b) => a - b)[Math.floor(0.9 * (highs.length - 1))];
  const top = 1.08 * ((band && usual ? Math.min(largest(highs), 4 * usual) : largest(highs)) || largest(marks?.[2] ?? []));
  const { x, y, nearest } = axes(svg, [first[0], first.at(-1)], top, count, show);
  const points = (values) => values.flatMap((value, index) => (value == null ? [] : [[x(first[index]), y(value)]]));
  const dots = (values, attributes) => points(values).map(([cx, cy]) => shape("circle", { cx, cy, r: 2.5, ...attributes }));
  if (band) svg.append(shape("polygon", { points: [...points(band[1]), ...points(band[0]).reverse()].join(" "), fill: `${PALETTE[0]}38` }));
  for (const [, color, values] of lines) {
    svg.append(shape("polyline", { points: points(values).join(" "), fill: "none", stroke: color, "stroke-width": 1.5 }));
    if (points(values).length <= 60) svg.append(...dots(values, { fill: color }));
  }
  const all = isAny(marks?.[2]) ? [...lines, marks] : lines;
  if (all !== lines) svg.append(...dots(marks[2], { fill: "none", stroke: marks[1] }));
  legend(section, all);
  tooltip(svg, (event) => {
    const at = nearest(first, event);
    return [
      width > 1 ? `${count(width)} steps from step ${first[at]}` : `step ${first[at]}`,
      ...all.flatMap(([label, , values]) => (values[at] == null ? [] : `${label}: ${show(values[at])}`)),
      ...(band && band[0][at] !== band[1][at] ? [`from ${show(band[0][at])} to ${show(band[1][at])}`] : []),
    ].join("\n");
  });
  return largest(highs) > top;
}

function drawSteps() {
  const steps = report.steps;
  if (!find("#steps").hidden) {
    const lines = [["step", PALETTE[0], steps.mean], ["on the GPU", PALETTE[2], steps.gpu], ["input wait", PALETTE[3], steps.input]];
    const marks = ["detailed, failed or last step", PALETTE[1], steps.apart];
    const isCut = chartBySteps(find("#steps"), lines, duration, [steps.least, steps.most], marks);
    const merged = [steps.width > 1 && `${count(steps.width)} steps`, steps.ranks > 1 && `${count(steps.ranks)} ranks`].filter(Boolean);
    find("#steps .hint").textContent = (merged.length ? `Each point is the mean of ${merged.join(" on ")}, and the band spans them all. ` : "")
      + (isCut ? `Steps at the top edge are off the scale; the slowest took ${duration(largest(steps.most))}.` : "");
  }
  if (!find("#peaks").hidden) {
    chartBySteps(find("#peaks"), [["on the GPU", PALETTE[2], steps.device_peak], ["resident on the host", PALETTE[0], steps.host_peak]], bytes);
  }
}

function drawMemory() {
  const section = find("#memory");
  if (section.hidden) return;
  const view = report.memory[find("select", section).selectedIndex];
  const [svg, highest] = [find("svg", section), largest(view.bytes)];
  const [start, end] = [Math.min(0, view.time[0]), Math.max(view.time.at(-1), largest(view.phases.map(([, end]) => end)))];
  const { x, y, nearest } = axes(svg, [start, end], 1.08 * highest, duration, bytes);
  const phases = view.phases.filter(([, , name]) => COLORS.has(name));
  svg.append(...phases.map(([from, to, name]) => shape("rect", {
    x: x(Math.max(from, start)), width: x(to) - x(Math.max(from, start)), y: 8, height: y(0) - 8, fill: COLORS.get(name), opacity: 0.22,
  })));
  const outline = `M${x(view.time[0])},${y(view.bytes[0])}${view.time.map((time, index) => `H${x(time)}V${y(view.bytes[index])}`).join("")}H${x(end)}`;
  svg.append(
    shape("path", { d: `${outline}V${y(0)}H${x(view.time[0])}`, fill: `${PALETTE[0]}38` }),
    shape("path", { d: outline, fill: "none", stroke: PALETTE[0] }),
    shape("circle", { cx: x(view.time[view.bytes.indexOf(highest)]), cy: y(highest), r: 4, fill: PALETTE[1] }),
  );
  legend(section, [["peak", PALETTE[1]], ...[...COLORS].filter(([name]) => phases.some((phase) => phase[2] === name))]);
  find(".hint", section).textContent = view.changes > view.time.length ? `The outline of ${count(view.changes)} changes, with their extremes.` : "";
  tooltip(svg, (event) => {
    const at = nearest(view.time, event);
    return `${bytes(view.bytes[at])} at ${duration(view.time[at])}`;
  });
}

function showOwners({ peak, kinds, owners }) {
  const section = find("#owners");
  find("h2", section).textContent = `Owners of the peak, ${bytes(peak)}`;
  stackedBar(section, kinds, bytes);
  const rows = owners.map(([name, size]) => [name, size, peak ? size / peak : null]);
  sortableTable(find(".table", section), { columns: [["Owner", "text"], ["Size", "bytes"], ["Share", "share"]], rows }, 9);
}

function addTable(table) {
  const section = element("section", "", { id: table.id, className: table.columns.length > 3 ? "wide" : "" });
  const [heading, holder] = ["heading", "table"].map((className) => element("div", "", { className }));
  const filter = element("input", "", { type: "search", placeholder: "Filter", ariaLabel: `Filter ${table.id}`, hidden: table.rows.length <= 12 });
  heading.append(element("h2", table.title), filter);
  section.append(heading, holder);
  if (["ranks", "nodes", "ops", "kernels"].includes(table.id)) section.dataset.name = table.id[0].toUpperCase() + table.id.slice(1);
  find("main").append(section);
  sortableTable(holder, table, 12, filter);
}

const hasContent = {
  advice: report.advice.length,
  steps: isAny(report.steps.mean) || isAny(report.steps.apart),
  peaks: isAny(report.steps.device_peak) || isAny(report.steps.host_peak),
  flame: false, // Until it has found something to draw.
  timeline: report.timelines.length,
  memory: report.memory.length,
  owners: report.memory.length,
  notes: report.notes.length,
};
Object.entries(hasContent).forEach(([id, has]) => { find(`#${id}`).hidden = !has; });
showOverview();
report.tables.forEach(addTable);
showFlame(find("#flame"), report.flame);
const drawTimeline = hasContent.timeline ? showTimeline(find("#timeline"), report.timelines) : () => {};
if (hasContent.memory) {
  choices(find("#memory"), report.memory.map(({ label }) => label), (index) => { showOwners(report.memory[index]); drawMemory(); });
}
for (const section of document.querySelectorAll("[data-name]:not([hidden])")) {
  find("#contents").append(element("a", section.dataset.name, { href: `#${section.id}` }));
}
drawSteps();
addEventListener("resize", () => { drawSteps(); drawTimeline(); drawMemory(); });
