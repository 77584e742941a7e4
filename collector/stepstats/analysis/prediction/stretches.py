"""Each thread's time, cut into stretches in which one thing happens."""

import numpy as np

from stepstats.analysis.prediction.step_graph import BETWEEN_STEPS, Kind, StepGraph, Turn
from stepstats.formats.timeline.lanes import assign_lanes
from stepstats.trace.intervals import innermost
from stepstats.trace.model import SOURCE_OPS, Phase
from stepstats.trace.table import Array, Groups, Table, lookup

MAIN = 0  # The lane of the thread that runs the step. It has no spans if an executor's own threads do all the work.

_MAIN_THREAD_NAMES = ("MainThread", "main")
_FRAMEWORK_PHASES = (Phase.FORWARD, Phase.BACKWARD, Phase.RECOMPUTE, Phase.OPTIMIZER)


class Stretches:
    """A lane is a thread, or one of the tasks that overlap on a thread. Times count from the graph's origin."""

    def __init__(self, graph: StepGraph, events: Table) -> None:
        """`events` are the device's."""
        self._graph, trace = graph, graph.trace
        self.start, step_end = (int(trace.steps[name][0]) - graph.origin for name in ("start", "end"))
        self.end = step_end + int(trace.steps["between_steps_ns"][0])  # The end of its turn of the loop.
        self.spans, self.waits, self._phases = map(self._within_step, (trace.spans, trace.waits, trace.phases))
        self._phases = self._phases.take(self._phases["phase"] != Phase.GARBAGE_COLLECTION)
        self._marks = self._within_step(trace.marks)
        self.device_ends: Array = events["ended"]
        lanes = self._add_lanes()
        launch_lanes = lookup(lanes, events["span"], MAIN)
        launches = np.minimum(events["launch"], self.end)

        main_times = np.array([0, self.start, step_end, self.end, *self._phases["start"], *self._phases["end"]])
        main_times = np.concatenate((main_times, self._marks["start"], self._marks["end"]))
        cuts = [(np.full(len(main_times), MAIN), main_times), (launch_lanes, launches)]
        cuts += [(table["lane"], table[name]) for table in (self.spans, self.waits) for name in ("start", "end")]
        cut_lanes, cut_times = map(np.concatenate, zip(*cuts, strict=True))
        groups = Groups(cut_lanes, cut_times)
        # One row for each moment, which stands for the stretch of its lane that ends there.
        rows = self.rows = Table({"lane": groups.first(cut_lanes), "end": groups.first(cut_times)})
        is_first = np.diff(rows["lane"], prepend=-1) != 0
        rows["start"] = np.where(is_first, 0, np.roll(rows["end"], 1))
        row_of_cut = groups.spread(np.arange(len(rows)))
        launch_rows = row_of_cut[len(main_times) :][: len(launches)]

        self._describe(is_first)
        self._give_lead_ins(launch_rows, events)
        self._find_launching(launches)
        self._find_input()
        self._find_time_between_steps(step_end)
        is_task_start = np.roll(~rows["is_idle"], -1) & (rows["is_idle"] | np.roll(self.is_new_task(), -1))
        turns = np.where(rows["lane"] == MAIN, Turn.MAIN_THREAD, np.where(is_task_start, Turn.TASK_START, Turn.END))
        rows["moment"] = graph.add_moments(rows["end"], turns)
        rows["previous"] = np.where(is_first, np.where(rows["lane"] == MAIN, 0, -1), rows["moment"] - 1)
        self.launched: Array = rows["moment"][launch_rows]
        self.spans["started"], self.spans["ended"] = rows["moment"][
            row_of_cut[len(main_times) + len(launches) :][: 2 * len(self.spans)].reshape(2, -1)
        ]
        graph.host_end = int(rows["moment"][rows["lane"] == MAIN][-1])

    def is_new_task(self) -> Array:
        """Whether each stretch is the first of another executor's record."""
        rows = self.rows
        starts = lookup(np.where(self.spans["saved"], self.spans["start"], -1), rows["span"], -1)
        result: Array = starts == rows["start"]
        return result

    def _within_step(self, table: Table) -> Table:
        bounds = {name: np.clip(table[name] - self._graph.origin, self.start, self.end) for name in ("start", "end")}
        return Table(table.columns | bounds | {"row": np.arange(len(table))}).take(bounds["end"] > bounds["start"])

    def _add_lanes(self) -> Array:
        """Returns the lane of each of the trace's spans, including those that take no time."""
        trace, spans = self._graph.trace, self.spans
        names = trace.names
        spans = self.spans = spans.take(~np.isin(names.of_nodes("op"), SOURCE_OPS)[spans["node"]])
        devices = np.unique(names.of_nodes("device"), return_inverse=True)[1][spans["node"]]
        overlaps = np.zeros(len(spans), np.int64)
        groups = Groups(devices, spans["thread"])
        for rows in np.split(groups.order, groups.starts[1:]):
            may_nest = not spans["saved"][rows].any()
            overlaps[rows] = assign_lanes(spans["start"][rows], spans["end"][rows], may_nest=may_nest)

        main = self._main_thread()
        is_main = (spans["thread"] == main) & ~spans["saved"] & (overlaps == 0)
        groups = Groups(devices, spans["thread"], overlaps)
        spans["lane"] = np.where(is_main, MAIN, groups.spread(np.arange(len(groups.sizes))) + 1)
        lane_of_thread = np.full(len(names.threads), len(groups.sizes) + 1) + np.arange(len(names.threads))
        lane_of_thread[spans["thread"][overlaps == 0]] = spans["lane"][overlaps == 0]
        lane_of_thread[main] = MAIN
        self.waits["lane"] = lane_of_thread[self.waits["thread"]]
        self.helpers = lane_of_thread[[thread.is_helper for thread in names.threads]]
        lanes = np.full(len(trace.spans), MAIN)
        lanes[spans["row"]] = spans["lane"]
        return lanes

    def _main_thread(self) -> int:
        """A Trace does not say which thread opened a step."""
        threads = self._graph.trace.names.threads
        named = [index for index, thread in enumerate(threads) if thread.name in _MAIN_THREAD_NAMES]
        spans = self.spans.take(~self.spans["saved"])
        is_own = np.array([not thread.is_helper for thread in threads])
        busy = np.where(is_own, np.bincount(spans["thread"], spans["self_ns"], len(threads)), 0)
        return max(named or range(len(threads)), key=lambda thread: busy[thread])

    def _describe(self, is_first: Array) -> None:
        rows, spans, names = self.rows, self.spans, self._graph.trace.names
        # Twice the times, so that the middle of a stretch of 1 ns is at neither of its ends.
        middles, on_main = rows["start"] + rows["end"], np.full(len(rows), MAIN)

        def holding(table: Table, lanes: Array) -> Array:
            own_lanes = table["lane"] if "lane" in table.columns else np.full(len(table), MAIN)
            return np.where(is_first, -1, innermost(own_lanes, 2 * table["start"], 2 * table["end"], lanes, middles))

        rows["span"], rows["wait"] = holding(spans, rows["lane"]), holding(self.waits, rows["lane"])
        rows["node"] = lookup(spans["node"], rows["span"], 0)
        rows["in_op"] = names.of_nodes("is_op")[rows["node"]]
        rows["is_idle"] = (rows["lane"] != MAIN) & (rows["span"] < 0) & (rows["wait"] < 0)
        rows["is_in_loop"] = (rows["lane"] == MAIN) | np.isin(rows["lane"], self.helpers)
        scopes = np.flatnonzero(~names.of_nodes("is_op")[spans["node"]])
        rows["scope"] = lookup(
            scopes, holding(spans.take(scopes), np.where(rows["is_in_loop"], MAIN, rows["lane"])), -1
        )
        rows["within"] = lookup(spans["node"], rows["scope"], 0)
        rows["mark"] = lookup(self._marks["node"], holding(self._marks, on_main), 0) * rows["is_in_loop"]
        rows["phase"] = lookup(self._phases["phase"], holding(self._phases, on_main), Phase.OTHER) * rows["is_in_loop"]

    def _give_lead_ins(self, launch_rows: Array, events: Table) -> None:
        """The Python that runs before an op is that op's, and so is what comes before a launch with a learned name.

        Marks keep that inside a module, which also gets the Python that runs after its last op.
        """
        rows = self.rows
        named = np.where(rows["in_op"] | rows["is_idle"] | (rows["lane"] != MAIN), rows["node"], 0)
        is_learned = events["learned"] & ~rows["in_op"][launch_rows]
        named[launch_rows[is_learned]] = events["node"][is_learned]
        following = np.minimum.accumulate(np.where(named > 0, np.arange(len(rows)), len(rows) - 1)[::-1])[::-1]
        is_alike = np.logical_and.reduce(
            [rows[key] == rows[key][following] for key in ("lane", "phase", "within", "mark")]
        )
        leads_in = is_alike & np.isin(rows["phase"], _FRAMEWORK_PHASES) | (named > 0)
        leads_in |= rows["is_idle"] & (rows["lane"] == rows["lane"][following])
        rows["node"] = np.where(leads_in & (named[following] > 0), named[following], rows["node"])
        is_bare = (rows["mark"] > 0) & ~self._graph.trace.names.of_nodes("is_op")[rows["node"]] & ~rows["is_idle"]
        rows["node"] = np.where(is_bare, rows["mark"], rows["node"])

    def _find_launching(self, launches: Array) -> None:
        """A graph stands in for all of the host's work, apart from the program's nodes that launch nothing."""
        spans, times = self.spans, np.sort(launches)
        counts = np.searchsorted(times, spans["end"], "right") - np.searchsorted(times, spans["start"])
        self.rows["is_launching"] = lookup(counts, self.rows["scope"], len(times)) > 0

    def _find_input(self) -> None:
        rows = self.rows
        is_input = (rows["lane"] == MAIN) & ((rows["phase"] == Phase.INPUT) | (rows["end"] <= self.start))
        rows["kind"] = np.where(is_input, Kind.INPUT, Kind.HOST)
        rows["phase"][is_input] = Phase.INPUT
        rows["is_launching"] &= ~is_input

    def _find_time_between_steps(self, step_end: int) -> None:
        """A CUDA graph of the step would not replace what the loop does after it."""
        rows = self.rows
        is_between = (rows["lane"] == MAIN) & (rows["start"] >= step_end) & (rows["end"] > step_end)
        rows["phase"][is_between] = BETWEEN_STEPS
        rows["is_launching"] &= ~is_between
