// Hands a step to Perfetto's viewer. The trace goes from this tab to that one, and over no network.

const PERFETTO = "https://ui.perfetto.dev";
const PERFETTO_PATIENCE_MS = 30_000;

// In Chrome's trace format, whose times are in microseconds.
function chromeTrace(step) {
  const ranks = [...new Set(step.tracks.map(({ rank }) => rank))];
  const traceEvents = step.tracks.flatMap((track, index) => {
    const place = { pid: ranks.indexOf(track.rank) + 1, tid: index + 1 };
    return [
      { ...place, ph: "M", name: "process_name", args: { name: track.rank || step.label } },
      { ...place, ph: "M", name: "thread_name", args: { name: track.label } },
      ...track.start.map((start, at) => ({
        ...place,
        ph: "X",
        cat: track.kind,
        name: step.texts[track.name[at]],
        ts: start / 1000,
        dur: track.length[at] / 1000,
        args: { node: step.texts[track.node[at]], phase: step.phases[track.phase[at]] },
      })),
    ];
  });
  return new TextEncoder().encode(JSON.stringify({ displayTimeUnit: "ns", traceEvents }));
}

const traceFileName = (step) => `${step.label.replace(/ \(.*/, "").replaceAll(" ", "-")}.json`;

// The viewer answers PING with PONG once it has loaded. `complain` is told why if it never does.
function openInPerfetto(step, complain) {
  const viewer = open(PERFETTO);
  if (!viewer) return complain("The browser did not open a tab. Allow pop-ups, or download the step.");
  const listening = new AbortController();
  const pinging = setInterval(() => viewer.postMessage("PING", PERFETTO), 100);
  const waiting = setTimeout(() => {
    stop();
    complain("Perfetto did not answer. Download the step, and open the file in any trace viewer.");
  }, PERFETTO_PATIENCE_MS);
  function stop() {
    clearInterval(pinging);
    clearTimeout(waiting);
    listening.abort();
  }
  addEventListener("message", ({ origin, data }) => {
    if (origin !== PERFETTO || data !== "PONG") return;
    stop();
    viewer.postMessage({ perfetto: { buffer: chromeTrace(step).buffer, title: step.label, fileName: traceFileName(step) } }, PERFETTO);
  }, { signal: listening.signal });
}

function downloadStep(step) {
  const href = URL.createObjectURL(new Blob([chromeTrace(step)], { type: "application/json" }));
  element("a", { href, download: traceFileName(step) }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
