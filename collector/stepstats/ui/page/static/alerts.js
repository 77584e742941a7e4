// Alerts, as a list and as marks on the history. Their times are in nanoseconds.

function alertsSection({ alerts }, lookAt) {
  const items = alerts.toSorted((a, b) => Boolean(a.ended_at) - Boolean(b.ended_at) || b.time - a.time).map((alert) => {
    const over = alert.ended_at ? ` Over since ${timeOfDay(alert.ended_at / 1e6)}.` : "";
    return element(
      "li",
      { className: alert.ended_at ? "dim" : "trouble" },
      prose(`${clockTime(alert.time / 1e6)} ${alert.kind}: ${alert.message}.${over} `),
      element("button", { className: "plain", onclick: () => lookAt(alert) }, "Show the stretch"),
      alert.details.length > 0 && element("details", {}, element("summary", {}, "Details"), element("pre", { tabIndex: 0 }, alert.details.join("\n"))),
    );
  });
  return items.length ? [heading("Alerts"), element("ul", {}, items)] : [];
}

// An alert is raised some time after the step at which its trouble began, and lasts until it is over.
function alertStretch(alert, history) {
  const raised = alert.time / 1e6;
  const onset = alert.step == null ? -1 : history.first.findLastIndex((first, point) => (
    first <= alert.step && alert.step <= history.last[point] && history.time[point] <= raised));
  const from = onset < 0 ? Math.min(raised, history.end) : history.time[onset];
  const lasts = !["outlier", "dead process"].includes(alert.kind);
  return { from, to: Math.max(from, alert.ended_at ? alert.ended_at / 1e6 : lasts ? history.end : from) };
}

// Each mark is { kind, text, from, to, color }.
function marksOf({ alerts, history }) {
  const other = [...history.restarts.map(([from, to]) => ["restart", from, to]), ...history.pauses];
  return [
    ...alerts.map((alert) => ({ kind: "alert", text: `${alert.kind}: ${alert.message}`, color: themeColor("red"), ...alertStretch(alert, history) })),
    ...other.map(([kind, from, to]) => ({ kind, text: `${kind}, ${duration((to - from) * 1e6)}`, from, to, color: colorOf(kind) })),
  ];
}
