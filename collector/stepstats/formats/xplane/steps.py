"""The steps of a file, and the step that each event worked for, even if it ran later or on another thread."""

import re

import numpy as np

from stepstats.formats.building import marked_steps, one_step, open_on_lane, step_at
from stepstats.formats.xplane.space import ABSENT, Space
from stepstats.trace.intervals import enclosing, innermost
from stepstats.trace.model import LATEST_TIME, NO_STEP, PHASE, Phase, Trace
from stepstats.trace.table import Array, Groups, Table, lookup, position_of, stacked

_MAX_HOPS = 16  # A hop goes from one thread to another. The runtime for TPUs takes about five.
_JIT_CALL = re.compile(r"PjitFunction\(")
_DEVICE = re.compile("/device:")


class Links:
    """The profiler's arrows, from an event that hands work over to the event that does it."""

    def __init__(self, space: Space, host: Table) -> None:
        self._space = space
        self._producers = host.take(space.stat("_p", host) != ABSENT)
        self._consumers = host.take(space.stat("_c", host) != ABSENT)
        self._producer_of_consumer = self._producer_rows(self._consumers)

    def handed_over(self, consumers: Table) -> tuple[Array, Array]:
        """The lane and the start of each event's producer, or -1 and 0."""
        rows = self._producer_rows(consumers)
        return lookup(self._producers["lane"], rows, -1), lookup(self._producers["start"], rows, 0)

    def origins(self, lanes: Array, times: Array) -> Array:
        """When the work that a lane was doing at each time was first asked for."""
        lanes, times, unsettled = lanes.copy(), times.copy(), np.arange(len(times))
        for _ in range(_MAX_HOPS):
            consumers = open_on_lane(self._consumers, lanes[unsettled], times[unsettled])
            producers = lookup(self._producer_of_consumer, consumers, -1)
            unsettled, producers = unsettled[producers >= 0], producers[producers >= 0]
            if not len(unsettled):
                break
            lanes[unsettled], times[unsettled] = (self._producers[name][producers] for name in ("lane", "start"))
        return times

    def _producer_rows(self, consumers: Table) -> Array:
        """An id can be used again, so the latest producer counts. A device's clock can run behind the host's."""
        stat, producers = self._space.stat, self._producers
        types = np.append(stat("_pt", producers), stat("_ct", consumers))
        ids = np.append(stat("_p", producers), stat("_c", consumers))
        groups = Groups(types, ids)
        offered, wanted = np.split(groups.spread(np.arange(len(groups.starts))), [len(producers)])
        forever = np.full(len(producers), LATEST_TIME)
        latest = innermost(offered, producers["start"], forever, wanted, consumers["start"])
        return np.where(latest >= 0, latest, position_of(wanted, offered))


class Steps:
    """Finds steps from the host's step annotations, or else from the devices' `Steps` lines.

    Without either, there is one step.
    """

    def __init__(self, space: Space, host: Table, work: list[Table]) -> None:
        self._space = space
        self._groups = np.zeros(0, np.int64)  # The `group_id` of each step, where it came from one.
        self.markers = host.take(space.stat("step_num", host) != ABSENT)
        of_devices = space.on_lines(_DEVICE, "Steps$")
        self.are_on_host = bool(len(self.markers))
        self.are_marked = self.are_on_host or bool(len(of_devices))
        if self.are_on_host:
            self.table = self._annotated()
        elif self.are_marked:
            self.table = self._of_devices(of_devices, host)
        else:
            self.table = one_step(*work)

    def of(self, events: Table, asked_at: Array) -> Array:
        """The number of each event's step."""
        if not self.are_marked:
            return np.zeros(len(events), np.int64)
        if self.are_on_host:
            return step_at(self.table, asked_at)
        rows = position_of(self._space.stat("group_id", events), self._groups)
        return np.where(rows >= 0, self.table["number"][rows], step_at(self.table, events["start"]))

    def move_to(self, ops: Table) -> None:
        """On the CPU the ops are the step, and Python only asks for them. So a step lasts until they are done."""
        steps = self.table
        steps["end"] = np.maximum.accumulate(_done_at(steps, ops))
        steps["start"][1:] = np.maximum(steps["start"][1:], steps["end"][:-1])

    def _annotated(self) -> Table:
        """A marker around other markers is that of an epoch."""
        markers = self.markers
        markers["number"] = self._space.stat("step_num", markers)
        parents = enclosing(markers["lane"], markers["start"], markers["end"])
        is_part = (parents >= 0) & (np.bincount(parents + 1)[parents + 1] > 1)
        return marked_steps(markers.take(~np.isin(np.arange(len(markers)), parents[is_part])))

    def _of_devices(self, marks: Table, host: Table) -> Table:
        """Each device has its own mark of a step. The step also covers the host's events of the same group."""
        space = self._space
        names, which = np.unique(marks["name"], return_inverse=True)
        texts = [space.texts[name] for name in names.tolist()]
        named = np.array([int(text) if re.fullmatch("[0-9]{1,15}", text) else -1 for text in texts])[which]
        given, group_ids = space.stat("step_num", marks), space.stat("group_id", marks)
        numbers = np.where(given != ABSENT, given, named)
        keys = np.where(group_ids != ABSENT, group_ids, np.where(numbers >= 0, numbers, marks["name"]))
        of_host = space.stat("group_id", host)
        is_member = np.isin(of_host, group_ids[group_ids != ABSENT])
        both, keys = stacked([host.take(is_member), marks]), np.append(of_host[is_member], keys)
        groups = Groups(keys)
        columns = {"start": -groups.max(-both["start"]), "end": groups.max(both["end"]), "group": groups.first(keys)}
        steps = Table(columns | {"number": groups.last(np.append(of_host[is_member], numbers))})
        steps = steps.take(np.argsort(steps["start"], kind="stable"))
        self._groups = steps["group"]
        if len(np.unique(steps["number"])) < len(steps):  # Equal numbers would join steps that overlap.
            steps["number"] = np.arange(len(steps))
        return marked_steps(steps)


def call_times(space: Space, host: Table, ops: Table) -> Array:
    """When Python called the program that each of the CPU's ops is part of, or 0.

    JAX returns from a call before the CPU has run it, and records no arrow between the two. But a function's runs
    are in the order of its calls.
    """
    calls = host.take(space.matches(host["name"], _JIT_CALL))
    calls = calls.take(enclosing(calls["lane"], calls["start"], calls["end"]) < 0)
    starts_by_function: dict[str, list[int]] = {}
    for name, start in calls.take(np.argsort(calls["start"], kind="stable")).rows("name", "start"):
        starts_by_function.setdefault(_function(space.texts[name]), []).append(start)

    modules = space.stat("hlo_module", ops)
    runs = Groups(modules, space.stat("run_id", ops))
    run_modules, run_starts = runs.first(modules), -runs.max(-ops["start"])
    called = np.zeros(len(run_starts), np.int64)
    by_module = Groups(run_modules)
    for own in np.split(by_module.order, by_module.starts[1:]) if len(ops) else ():
        starts = np.array(starts_by_function.get(_function(space.texts[run_modules[own[0]]]), []), np.int64)
        own = own[np.argsort(run_starts[own], kind="stable")]
        # No run is earlier than its call. The first runs may have been called before the profile began.
        calls_before = np.searchsorted(starts, run_starts[own], "right")
        uncalled = max(int((np.arange(1, len(own) + 1) - calls_before).max()), 0)
        if len(starts):
            called[own[:uncalled]] = 1  # This time is before every step.
            called[own[uncalled:]] = starts[: len(own) - uncalled]
    return runs.spread(called)


def _function(name: str) -> str:
    """The same for "PjitFunction(<lambda>)" and "jit__lambda"."""
    return re.sub(r"[\W_]", "", re.sub(r"^(PjitFunction\()?(p?jit[(_])?", "", name))


def _done_at(steps: Table, work: Table) -> Array:
    done, is_in_step = steps["end"].copy(), work["step"] != NO_STEP
    np.maximum.at(done, position_of(work["step"][is_in_step], steps["number"]), work["end"][is_in_step])
    return done


def mark_late_work(trace: Trace) -> None:
    """Notes the steps whose kernels outlasted them, as our own runs of JAX do. They are timed until those are done."""
    steps = trace.steps
    done = _done_at(steps, trace.device_events)
    steps["ended_behind"] = done > steps["end"]
    steps["began_behind"][1:] = done[:-1] > steps["start"][1:]
    steps["began_behind"][1:] &= steps["ended_behind"][:-1]
    has_caught_up = steps["ended_behind"] & ~np.append(steps["began_behind"][1:], False)
    rows = zip(*(column[has_caught_up].tolist() for column in (steps["end"], done, steps["number"])), strict=True)
    waits = [(end, until, until - end, number, Phase.CATCHING_UP) for end, until, number in rows]
    trace.phases = trace.phases.followed_by(Table.from_tuples(PHASE, waits))
