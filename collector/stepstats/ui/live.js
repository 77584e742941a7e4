// Text from the run goes in only through textContent. The token is in the fragment, which is sent to no one.
"use strict";

const COLORS = {
  "input wait": "#e0a030", "idle for input": "#e0a030", forward: "#3b7dd8", copies: "#3b7dd8", backward: "#2e9d6b", compute: "#2e9d6b",
  optimizer: "#9b5fc0", "idle for launches": "#9b5fc0", "idle after syncs": "#d873a8", "between steps": "#45b5c4", "exposed communication": "#d6604d",
};
const GREY = "#9aa0ac";
const byId = (id) => document.getElementById(id);
const scaled = (units) => (value) => {
  if (value == null) return "?";
  const [unit, size] = units.find(([, size]) => value >= size) ?? units.at(-1);
  return `${Number((value / size).toPrecision(3))} ${unit}`;
};
const duration = scaled([["s", 1e9], ["ms", 1e6], ["us", 1e3]]);
const bytes = scaled([["GiB", 2 ** 30], ["MiB", 2 ** 20], ["KiB", 2 ** 10], ["B", 1]]);

function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function shape(tag, attributes, text = "") {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  Object.entries(attributes).forEach(([name, value]) => made.setAttribute(name, value));
  made.textContent = text;
  return made;
}

function table({ id, title, columns, rows }) {
  const row = (tag, cells) => {
    const made = element("tr");
    made.append(...cells.map((cell) => element(tag, cell)));
    return made;
  };
  byId(id).replaceChildren(...(columns ? [row("th", columns)] : []), ...rows.map((cells) => row("td", cells)));
  if (title) byId(id).previousElementSibling.textContent = title;
  byId(id).parentElement.hidden = !rows.length;
}

function chart(id, steps, series, show) {
  const svg = byId(id);
  const [left, right, top, bottom] = [62, svg.clientWidth - 4, 8, svg.clientHeight - 18];
  const highest = Math.max(...series.flat()) * 1.05 || 1;
  const x = (index) => left + (index / Math.max(steps.length - 1, 1)) * (right - left);
  const y = (value) => bottom - (value / highest) * (bottom - top);
  const points = (values) => values.flatMap((value, index) => (value == null ? [] : `${x(index)},${y(value)}`));
  svg.replaceChildren(
    ...[0, highest / 2, highest].flatMap((level) => [
      shape("line", { x1: left, x2: right, y1: y(level), y2: y(level) }),
      shape("text", { x: left - 6, y: y(level) + 4, "text-anchor": "end" }, level ? show(level) : "0"),
    ]),
    shape("text", { x: left, y: bottom + 14 }, `step ${steps[0] ?? 0}`),
    shape("text", { x: right, y: bottom + 14, "text-anchor": "end" }, steps.at(-1)),
    ...series.map((values) => shape("polyline", { points: points(values).join(" ") })),
  );
}

let shownAlerts = null;

function showAlerts(alerts) {
  const latest = JSON.stringify(alerts.at(-1) ?? "");
  if (latest === shownAlerts) return; // Or the stacks that someone is reading would fold up.
  shownAlerts = latest;
  const items = alerts.slice(-20).reverse().map((alert) => {
    const line = `${new Date(alert.time / 1e6).toLocaleTimeString()} ${alert.kind}: ${alert.message}`;
    if (!alert.details) return element("p", line, "alert");
    const folded = element("details", "", "alert");
    folded.append(element("summary", line), element("pre", alert.details));
    return folded;
  });
  byId("alerts").replaceChildren(...(items.length ? items : [element("p", "None.")]));
}

function showSplit(split) {
  const parts = Object.keys(split);
  const colored = (made, part) => {
    made.style.cssText = `--part: ${COLORS[part] ?? GREY}; flex-grow: ${split[part]}`;
    return made;
  };
  byId("split").replaceChildren(...parts.map((part) => colored(element("div"), part)));
  byId("legend").replaceChildren(...parts.map((part) => colored(element("span", `${part} ${duration(split[part])}`), part)));
}

function show(status) {
  const { trend, ranks } = status;
  const [first] = ranks;
  byId("run").textContent = [status.folder, status.model].filter(Boolean).join(" · ");
  byId("verdict").textContent = status.verdict;
  byId("messages").textContent = status.messages.join("\n");
  if (first?.steps) {
    byId("steps").textContent = `${first.steps} so far, median ${duration(status.figures.step_period?.p50_ns)}`;
    const onGpu = first.device_peak_bytes == null ? "" : `, GPU (green) ${bytes(first.device_peak_bytes)}`;
    byId("memory").textContent = `host ${bytes(first.host_peak_bytes)}${onGpu}`;
  }
  showAlerts(status.alerts);
  showSplit(status.split);
  chart("times", trend.step, [trend.time_ns], duration);
  chart("peaks", trend.step, [trend.host_peak_bytes, trend.device_peak_bytes], bytes);
  table({ id: "facts", rows: status.facts });
  status.tables.forEach(table);
}

async function refresh() {
  const token = decodeURIComponent(location.hash.slice(1));
  try {
    const response = await fetch("status.json", { headers: token ? { Authorization: `Bearer ${token}` } : {} });
    if (response.ok) show(await response.json());
    byId("connection").textContent = response.ok ? "" : response.status === 401 ? "Add #TOKEN to the address." : response.statusText;
  } catch {
    byId("connection").textContent = "The daemon is not answering. This is the last that it showed.";
  }
  setTimeout(refresh, 500);
}

refresh();
