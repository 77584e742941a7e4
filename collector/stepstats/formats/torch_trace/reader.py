"""Puts a Trace together from one file."""

from pathlib import Path

import msgspec
import numpy as np

from stepstats.errors import InputError
from stepstats.formats.files import read_bytes
from stepstats.formats.torch_trace.collectives import collective_notes
from stepstats.formats.torch_trace.device import blocking_calls, device_events, link, place_calls
from stepstats.formats.torch_trace.events import Category, Events, is_cut_short
from stepstats.formats.torch_trace.host import Host, read_host
from stepstats.formats.torch_trace.memory import add_memory
from stepstats.formats.torch_trace.nesting import holding
from stepstats.formats.torch_trace.nodes import name_spans
from stepstats.formats.torch_trace.operands import Call
from stepstats.formats.torch_trace.phases import find_phases
from stepstats.formats.torch_trace.python_calls import module_calls
from stepstats.text import printable
from stepstats.trace.dtypes import layout
from stepstats.trace.model import (
    IMPORTED,
    NO_STEP,
    OUTPUT,
    SPAN,
    STEP,
    UNKNOWN,
    WAIT,
    GpuSource,
    Level,
    Note,
    Phase,
    Process,
    ThreadInfo,
    Trace,
)
from stepstats.trace.table import Array, Table, position_of

MAX_BYTES = 16 << 30
CUT_SHORT = "the profiler's stop"  # The `error` of a step that it left empty.

_ASSUMED_WORKERS = 8  # A trace says that a loader has some, but not how many.
_WORK = Category.OP, Category.ANNOTATION, Category.CALL, Category.KERNEL, Category.COPY, Category.MEMSET


def read_torch_trace(path: Path) -> Trace:
    contents = read_bytes(path, MAX_BYTES)
    try:
        events = Events(contents)
        if not len(events.of(*_WORK)):
            raise InputError(f"{path}: not a trace of torch.profiler's, or one with no op and no kernel")
        return _Builder(events).trace
    except InputError:
        raise
    except msgspec.ValidationError as error:
        raise InputError(f"{path}: not a trace of torch.profiler's: {printable(str(error))}") from error
    except msgspec.DecodeError as error:
        cause = "the JSON is cut short" if is_cut_short(error) else str(error)
        raise InputError(f"{path}: {cause}") from error
    except RecursionError as error:
        raise InputError(f"{path}: the JSON nests too deeply") from error
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"{path}: a malformed PyTorch trace: {printable(str(error)[:200])}") from error


class _Builder:
    def __init__(self, events: Events) -> None:
        self._events, self._strings = events, {"": 0}
        work, calls = link(events)
        modules = module_calls(events)
        launches = calls.take(np.unique(work["call"][work["call"] >= 0]))
        host = read_host(events, launches.take(holding(modules, launches) >= 0))

        pid = next(iter(events.fields(host.spans if len(host.spans) else calls, "pid")), 0)
        self.trace = trace = Trace(Process(events.document.distributed.rank, _number(pid), IMPORTED))
        trace.phases = find_phases(events, host, modules)
        node_calls = name_spans(events, host, modules, trace.names)
        place_calls(events, host, calls)
        trace.device_events = device_events(events, host, work, calls, trace.phases)
        trace.device_events["name"] = self._string_ids(trace.device_events["name"])
        waits = blocking_calls(events, work, calls)
        threads = self._add_threads(host, waits)
        waits["name"], waits["thread"] = self._string_ids(waits["name"]), threads[waits["lane"]]
        trace.waits = Table({name: waits[name] for name in WAIT.names or ()})
        self._add_spans(host.spans, threads, node_calls)
        self._add_steps(host)
        add_memory(events, host, trace, self._string_id)
        trace.notes += self._notes(host) + collective_notes(events, host, trace.names)

    def _string_id(self, text: str) -> int:
        if text not in self._strings:
            self._strings[text] = len(self._strings)
            self.trace.names.strings.append(text)
        return self._strings[text]

    def _string_ids(self, names: Array) -> Array:
        used, which = np.unique(names, return_inverse=True)
        result: Array = np.array([self._string_id(self._events.names[name]) for name in used.tolist()], np.int64)[which]
        return result

    def _add_threads(self, host: Host, waits: Table) -> Array:
        """Returns each lane's thread id."""
        threads, ids = self.trace.names.threads, np.zeros(len(self._events.lanes), np.int64)
        of_backward = set(np.unique(host.spans["lane"][host.spans["root"] >= 0]).tolist()) - {host.lane}
        for lane in sorted(np.union1d(host.spans["lane"], waits["lane"]).tolist(), key=lambda lane: lane != host.lane):
            number, ids[lane] = _number(self._events.lanes[lane]), len(threads)
            name = "main" if lane == host.lane else "autograd" if lane in of_backward else f"thread {number}"
            threads.append(ThreadInfo(name, number, number & 0xFFFFFFFF, lane in of_backward))
        return ids

    def _add_spans(self, spans: Table, threads: Array, calls: list[Call]) -> None:
        table = self.trace.spans = Table({name: np.zeros(len(spans), SPAN[name]) for name in SPAN.names or ()})
        # While autograd's threads work, the loop only waits, so that is not its annotation's own time.
        parents = np.where(spans["parent"] >= 0, spans["parent"], spans["awaited_in"])
        own, inner = spans["end"] - spans["start"], np.flatnonzero(parents >= 0)
        shared = np.minimum(spans["end"][inner], spans["end"][parents[inner]]) - spans["start"][inner]
        np.subtract.at(own, parents[inner], shared)
        own = np.maximum(own, 0)
        flops = np.array([call.flops for call in calls], np.int64)[spans["node"]]
        table.columns |= {name: spans[name] for name in ("start", "end", "step", "node")}
        table.columns |= {"self_ns": own, "self_micros": (own + 500) // 1000, "flops": flops}
        table["thread"] = threads[spans["lane"]]

        results = {node: layout(*call.result) for node, call in enumerate(calls) if call.result}
        described = Table.from_tuples(
            OUTPUT, ((0, 0, dtype, rank, dims, size, 0, 0, False) for size, (dtype, rank, *dims) in results.values())
        )
        which = position_of(spans["node"], np.array(list(results), np.int64))
        self.trace.outputs = described.take(which[which >= 0])
        self.trace.outputs["span"] = np.flatnonzero(which >= 0)

    def _add_steps(self, host: Host) -> None:
        trace, events, spans = self.trace, self.trace.device_events, host.spans
        steps = trace.steps = Table.from_structured(np.zeros(len(host.steps), STEP))
        steps.columns |= host.steps.columns
        numbers = steps["number"]
        for column in ("input_wait_ns", "overhead_ns", "host_peak_bytes", "device_peak_bytes", "gpu_ns"):
            steps[column][:] = UNKNOWN
        steps["level"][:] = Level.OPS if spans["is_op"].any() else Level.KERNELS if len(events) else Level.STEPS
        steps["gpu_source"][:] = GpuSource.SAVED if len(events) else GpuSource.NONE
        steps["incomplete"] = np.isin(numbers, events["step"][events["end"] == 0])
        if len(host.loaders):
            waits = trace.phases.take(trace.phases["phase"] == Phase.INPUT)
            steps["input_wait_ns"][:] = 0
            np.add.at(steps["input_wait_ns"], position_of(waits["step"], numbers), waits["own_ns"])
        # The last call of step() opens a step that the end of the `with` block closes at once.
        is_busy = np.isin(numbers, np.concatenate((spans["step"], events["step"][events["launch"] > 0])))
        if len(steps) > 1 and is_busy[:-1].any() and not is_busy[-1]:
            steps["error"][-1] = self._string_id(CUT_SHORT)

    def _notes(self, host: Host) -> list[Note]:
        document, used = self._events.document, self.trace.device_events["device"]
        gpu = int(np.bincount(np.minimum(used, 1 << 16)).argmax()) if len(used) else None
        name = next((device.name for device in document.devices if device.id == gpu), None)
        unread = self._events.unread()
        if unread and not len(used):  # The work was done elsewhere, so this must not be judged as a job on the CPU.
            name = next((device.name for device in document.devices), None)
        bodies = {"world_size": document.distributed.world_size, "gpu_name": name}
        notes = [Note(kind, NO_STEP, body) for kind, body in bodies.items() if body]
        if unread:
            listed = ", ".join(f"{count:,} of {printable(category[:60])}" for category, count in unread.most_common(5))
            message = f"Events of unknown categories, as from another accelerator, are not read: {listed}."
            notes.append(Note("message", NO_STEP, message))
        if len(host.loaders):
            has_workers = self._events.named(host.loaders, ".*_MultiProcessingDataLoaderIter").any()
            notes.append(Note("loader_workers", NO_STEP, _ASSUMED_WORKERS if has_workers else 0))
        return notes


def _number(identifier: int | str) -> int:
    return abs(int(identifier)) % (1 << 63) if str(identifier).removeprefix("-").isdecimal() else 0
