// What the sections are made of. Text from a run goes in only through textContent, title or fillText.
"use strict";

const GREY = "#b4b9c2";
const COLORS = new Map(Object.entries({
  input: "#eab54f", forward: "#7fb0ee", backward: "#6cc79c", recompute: "#b5d96a", optimizer: "#c39be0",
  communication: "#ef8a7a", wait: "#e58fb8",
}));
const PALETTE = ["#3b7dd8", "#d6604d", "#2e9d6b", "#e0a030", "#9b5fc0", "#d873a8", "#45b5c4", "#8c6d4f"];
const find = (selector, within = document) => within.querySelector(selector);
const spaced = (name) => name.replaceAll("_", " ");
const threeDigits = (value) => Number(value.toPrecision(Math.abs(value) >= 1000 ? 4 : 3));
const scaled = (units) => (value) => {
  const [unit, size] = units.find(([, size]) => Math.abs(value) >= size) ?? units.at(-1);
  return value ? `${threeDigits(value / size)} ${unit}`.trim() : "0";
};
const duration = scaled([["s", 1e9], ["ms", 1e6], ["us", 1e3], ["ns", 1]]);
const bytes = scaled([["GiB", 2 ** 30], ["MiB", 2 ** 20], ["KiB", 2 ** 10], ["B", 1]]);
const large = scaled([["P", 1e15], ["T", 1e12], ["G", 1e9], ["M", 1e6]]);
const count = (value) => (value >= 1e6 ? large(value) : value.toLocaleString("en", { maximumFractionDigits: value < 100 ? 2 : 0 }));
const percent = (share) => `${(100 * share).toFixed(share < 0.1 ? 1 : 0)}%`;
const UNITS = { time: duration, bytes, count, flops: count, share: percent, percent: (value) => percent(value / 100), id: String, text: String };
const largest = (values) => values.reduce((most, value) => Math.max(most, value ?? 0), 0);

function element(tag, text = "", properties = {}) {
  return Object.assign(document.createElement(tag), { textContent: text }, properties);
}

function shape(tag, attributes, text = "") {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  Object.entries(attributes).forEach(([name, value]) => made.setAttribute(name, value));
  made.textContent = text;
  return made;
}

function colored(made, color) {
  made.style.setProperty("--part", color);
  return made;
}

function legend(section, entries) {
  find(".legend", section).replaceChildren(...entries.map(([text, color]) => colored(element("span", text), color)));
}

function partColor(name, index) {
  return name.startsWith("other") ? GREY : COLORS.get(name.replace(" wait", "")) ?? PALETTE[index % PALETTE.length];
}

// For records that have no phases. A name keeps its color wherever it appears.
function nameColor(name) {
  const hash = [...name.slice(-40)].reduce((sum, letter) => (31 * sum + letter.codePointAt(0)) % 9973, 0);
  return `hsl(${170 + (hash % 110)} 55% 76%)`;
}

function stackedBar(section, parts, show) {
  const whole = parts.reduce((sum, [, value]) => sum + value, 0);
  const shown = parts.map(([name, value], index) => [spaced(name), value, partColor(name, index)])
    .filter(([, value]) => value > 0);
  find(".bar", section).hidden = !shown.length;
  find(".bar", section).replaceChildren(...shown.map(([title, value, color]) => {
    const part = colored(element("div", "", { title }), color);
    part.style.flexGrow = (100 * value) / whole;
    return part;
  }));
  legend(section, shown.map(([name, value, color]) => [`${name} ${show(value)} (${percent(value / whole)})`, color]));
}

function choices(section, labels, onChoice) {
  const select = find("select", section);
  select.replaceChildren(...labels.map((label) => element("option", label)));
  select.onchange = () => onChoice(select.selectedIndex);
  onChoice(0);
}

function tooltip(target, describe) {
  const tip = find("#tip");
  target.onpointermove = (event) => {
    tip.textContent = describe(event) ?? "";
    tip.hidden = !tip.textContent;
    tip.style.left = `${Math.max(Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20), 0)}px`;
    const below = event.clientY + 18;
    tip.style.top = `${below + tip.offsetHeight < innerHeight ? below : event.clientY - tip.offsetHeight - 8}px`;
  };
  target.onpointerleave = () => { tip.hidden = true; };
}

// About `wanted` round numbers from `low` to `high`, as multiples of a power of `base`.
function ticks(low, high, wanted, base = 10) {
  const rough = Math.max((high - low) / Math.max(wanted, 1), 1);
  const power = base ** Math.floor(Math.log(rough) / Math.log(base));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough && (base === 10 || factor < 5));
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, index) => (first + index) * step);
}

// Draws axes, and returns the scales for whatever goes on them.
function axes(svg, [low, high], top, showX, showY) {
  const [left, right, bottom] = [62, Math.max(svg.clientWidth - 16, 63), svg.clientHeight - 20];
  const x = (value) => (high > low ? left + ((value - low) / (high - low)) * (right - left) : (left + right) / 2);
  const y = (value) => bottom - (Math.min(value, top) / (top || 1)) * (bottom - 8);
  svg.replaceChildren(
    ...ticks(0, top, 5, showY === bytes ? 2 : 10).flatMap((level) => [
      shape("line", { x1: left, x2: right, y1: y(level), y2: y(level) }),
      shape("text", { x: left - 6, y: y(level) + 4, "text-anchor": "end" }, showY(level)),
    ]),
    ...ticks(low, high, (right - left) / 70).map((at) => shape("text", { x: x(at), y: bottom + 15, "text-anchor": "middle" }, showX(at))),
  );
  const nearest = (places, event) => {
    const distance = (index) => Math.abs(x(places[index]) - (event.clientX - svg.getBoundingClientRect().left));
    return places.reduce((best, _, index) => (distance(index) < distance(best) ? index : best), 0);
  };
  return { x, y, nearest };
}

function sortableTable(holder, { columns, rows, left_out: leftOut = 0 }, firstRows = 12, filter = null) {
  let [sorted, sortedBy, isDescending, showsAll] = [rows, -1, false, false];
  const className = (column) => (columns[column][1] === "text" ? "text" : "");
  const sortBy = (column) => {
    isDescending = column === sortedBy ? !isDescending : !["text", "id"].includes(columns[column][1]);
    sortedBy = column;
    const order = (a, b) => (typeof a === "string" ? a.localeCompare(b, "en", { numeric: true }) : a - b);
    const known = rows.filter((row) => row[column] != null);
    known.sort((a, b) => order(a[column], b[column]) * (isDescending ? -1 : 1));
    sorted = [...known, ...rows.filter((row) => row[column] == null)];
    draw();
    holder.querySelectorAll("th button")[column].focus();
  };
  const draw = () => {
    const wanted = filter?.value.toLowerCase() ?? "";
    const matching = sorted.filter((row) => String(row[0]).toLowerCase().includes(wanted));
    const table = element("table");
    table.createTHead().insertRow().append(...columns.map(([heading], column) => {
      const cell = element("th", "", { className: className(column) });
      if (column === sortedBy) cell.setAttribute("aria-sort", isDescending ? "descending" : "ascending");
      cell.append(element("button", heading, { onclick: () => sortBy(column) }));
      return cell;
    }));
    const body = table.createTBody();
    for (const row of showsAll ? matching : matching.slice(0, firstRows)) {
      body.appendChild(element("tr")).append(...row.map((value, column) => (value == null
        ? element("td", "\u2013", { className: `dim ${className(column)}`, title: "not measured" })
        : element("td", UNITS[columns[column][1]](value), { className: className(column), title: value }))));
    }
    const footer = element("p", leftOut ? `${count(leftOut)} more rows are not in this page. ` : "", { className: "hint" });
    if (matching.length > firstRows) {
      const onclick = () => { showsAll = !showsAll; draw(); };
      footer.append(element("button", showsAll ? "Show fewer" : `Show all ${count(matching.length)}`, { className: "plain", onclick }));
    }
    holder.replaceChildren(table, footer);
  };
  if (filter) filter.oninput = draw;
  draw();
}
