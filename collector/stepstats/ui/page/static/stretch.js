// Compares a stretch of the history with the rest of the run. `from` and `to` are its first and last points.

function comparisonTable(id, title, nameLabel, rows) {
  const signed = (time) => (time > 0 ? "+" : "") + duration(time);
  const values = rows.map(([name, usual, here]) => [name, usual, here, usual == null || here == null ? null : here - usual]);
  const cells = values.map(([name, ...times]) => [name, ...times.map((time, column) => (time == null ? "" : (column === 2 ? signed : duration)(time)))]);
  return { id, title, columns: [[nameLabel, "text"], ["Usual", "time"], ["Here", "time"], ["Change", "time"]], rows: values, cells };
}

function splitTable(history, from, to) {
  // A point may stand for more steps than its neighbour, so means are weighted.
  const mean = (column, isInside) => {
    const points = [...column.keys()].filter((point) => column[point] != null && (from <= point && point <= to) === isInside);
    const steps = sum(points.map((point) => history.steps[point]));
    return steps ? sum(points.map((point) => column[point] * history.steps[point])) / steps : null;
  };
  const other = history.mean.map((time, point) => (time == null ? null : Math.max(time - sum(history.parts.map(([, part]) => part[point])), 0)));
  const columns = [["whole step", history.mean], ...history.parts, ["other", other], ["on the GPU", history.gpu]];
  const rows = columns.filter(([, column]) => isAnyKnown(column)).map(([name, column]) => [name, mean(column, false), mean(column, true)]);
  return comparisonTable("split", "Split of a mean step", "Part", rows);
}

function breakdownTable({ heading: title, names, bins }, index, from, to) {
  const means = (chosen) => {
    const [totals, steps] = [new Map(), sum(chosen.map((bin) => bin.steps))];
    for (const bin of chosen) bin.names.forEach((name, at) => totals.set(name, (totals.get(name) ?? 0) + bin.times[at] / steps));
    return (name) => (steps ? totals.get(name) ?? 0 : null);
  };
  // Bins that reach over an edge of the stretch count only if none lies within it.
  const touching = bins.filter((bin) => bin.to >= from && bin.from <= to);
  const within = touching.filter((bin) => bin.from >= from && bin.to <= to);
  const [usual, here] = [means(bins.filter((bin) => bin.to < from || bin.from > to)), means(within.length ? within : touching)];
  const rows = names.map((name, id) => [name, usual(id), here(id)]).filter(([, before, now]) => before || now);
  const change = ([, before, now]) => Math.abs((now ?? 0) - (before ?? 0));
  const table = comparisonTable(`breakdown-${index}`, title, "Name", rows.sort((a, b) => change(b) - change(a)));
  if (!touching.length) table.notes = ["No step of this stretch was recorded in that detail."];
  else if (!within.length) table.notes = ["These are of a longer stretch around this one."];
  return table;
}

function stretchView(holder) {
  const showTables = tableList(find(".tables", holder), "stretch-");
  return (history, points) => {
    holder.hidden = !points;
    if (!points) return;
    const [from, to] = points;
    render(find("h2", holder), `Steps ${count(history.first[from])} to ${count(history.last[to])}`);
    render(find(".hint", holder), `From ${clockTime(history.time[from])}. "Usual" is the mean of the rest of the run.`);
    showTables([splitTable(history, from, to), ...history.breakdowns.map((each, index) => breakdownTable(each, index, from, to))]);
  };
}
