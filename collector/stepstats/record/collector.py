"""StepStatsCollector, the public face of recording."""

import contextlib
import os
import sys
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

import numpy as np

from stepstats.displayed import Displayed
from stepstats.record.frames import OUTSIDE_STEPS, open_frame
from stepstats.record.node import CompiledNode, GuardedNode, Node, describe_node
from stepstats.record.recorder import Recorder
from stepstats.record.settings import Settings
from stepstats.record.step import LabelledStep, Step, TimedInput
from stepstats.torch_private import compiled_as
from stepstats.trace.activities import TRAIN
from stepstats.trace.memory_report import MemoryReport
from stepstats.trace.model import NO_STEP, Level, Trace

if TYPE_CHECKING:  # Protobuf is loaded on first use, which keeps `import stepstats` quick.
    from stepstats.analysis.costs.model import CostModel, CostModelManager
    from stepstats.analysis.summary.build import Summary
    from stepstats.analysis.totals.ops import OpSummary
    from stepstats.protos import GraphDef, NodeExecStats, OpLogProto, RunMetadata, StepStats

LevelName = Literal["steps", "kernels", "ops"]

_Batch = TypeVar("_Batch")

_LEVELS = {level.name.lower(): level for level in Level}
_MAX_LOG_BYTES_IN_STEP_STATS = 64 << 20
_NOTHING: tuple[()] = ()


class StepStatsCollector(Displayed):
    """Records the time and memory of steps and of the nodes in them. Every method is thread-safe.

    Args:
        folder: Where to write this process's log. Without one, records stay in memory.
        model: A PyTorch module, or a dict of them by name, for the paths of its ops. By default, they are found.
        level: "steps", "kernels", "ops", or "auto" to record some steps in detail within `budget`.
        budget: The share of wall time that "auto" may cost.
        rank: This process's rank. By default, the launcher's.
        window: How many recent steps to keep in memory.
        gpu_buffer_bytes: The most memory for the records of kernel tracing between the ends of two steps.
        detach: Unload kernel tracing between detailed steps, unless CUDA graphs or another profiler make that unsafe.
        frameworks: Whether to time the phases and name the ops of PyTorch, JAX and CuPy.
        daemon: Start `stepstats daemon` for the folder, for as long as the run has a job on this machine.

    Example:
        import time

        from stepstats import StepStatsCollector

        with StepStatsCollector("runs/example") as stats:
            for batch in stats.iterate(range(10)):
                with stats.step():
                    with stats.node("forward"):
                        time.sleep(0.001)
                    with stats.node("update", inputs=["forward"]):
                        time.sleep(0.001)
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] | None = None,
        *,
        model: object = None,
        level: LevelName | Literal["auto"] = "auto",
        budget: float = 0.01,
        rank: int | None = None,
        window: int = 8192,
        gpu_buffer_bytes: int = 256 << 20,
        detach: bool = False,
        frameworks: bool = True,
        daemon: bool = False,
    ) -> None:
        if daemon and folder is None:
            raise ValueError("daemon=True needs a folder")
        check_options(level=level, budget=budget, rank=rank, window=window, gpu_buffer_bytes=gpu_buffer_bytes)
        fixed_level = _LEVELS.get(level)
        if _is_importing_main_in_worker():
            self._recorder = recorder = Recorder(None, Settings())
            recorder.silence()
        else:
            settings = Settings(fixed_level, budget, rank, window, gpu_buffer_bytes, detach, frameworks, daemon)
            self._recorder = recorder = Recorder(None if folder is None else Path(folder).expanduser(), settings, model)
            if model is not None:
                recorder.journal.note("model", NO_STEP, type(model).__name__)
        self._finalizer = weakref.finalize(self, recorder.close)  # Also runs when the interpreter exits.
        self._step_stats: StepStats | None = None
        self._cost_model: tuple[int, CostModel] | None = None  # With the number of frames that it covers.
        self._merged_into: weakref.WeakSet[CostModel] = weakref.WeakSet()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._recorder.error_at_exit = kind
        self.close()

    # Recording

    def step(
        self, level: LevelName | None = None, kind: str = TRAIN, samples: int | None = None, tokens: int | None = None
    ) -> Step:
        """Return a context manager that records one step. It has the step's `number` and `level`.

        Args:
            level: The level of this step, instead of the one that "auto" would choose.
            kind: The kind of step, such as "eval", "prefill" or "decode". Each kind has its own statistics.
            samples: How many samples the step handles. By default, this is read from the shape of a PyTorch model's
                input.
            tokens: The same for tokens.
        """
        # Step has no __init__, which would cost another call.
        step = Step() if kind is TRAIN and samples is None and tokens is None else LabelledStep(kind, samples, tokens)
        step._recorder, step._step = self._recorder, OUTSIDE_STEPS
        step._level = None if level is None else _parse_level(level)
        return step

    @compiled_as(lambda *_, **__: CompiledNode())
    def node(
        self,
        name: str,
        op: str = "",  # None of these is keyword-only, because that makes every call slower.
        inputs: Iterable[str | Node] = _NOTHING,
        outputs: Iterable[object] = _NOTHING,
        flops: int | None = None,
    ) -> Node:
        """Return a context manager or decorator that records one node, inside the node that is open in this task.

        Args:
            name: The node's name. The names of nested nodes are joined with "/".
            op: The type of operation, such as "MatMul".
            inputs: Earlier nodes or their names: "name", "name:port", or "^name" for a control edge.
            outputs: Arrays or `Output`s. To add one from inside the block, call `output()` on the node.
            flops: How many floating-point operations the node does.
        """
        recorder = self._recorder
        node = GuardedNode() if recorder.guards and recorder.take_guard() else Node()
        node._recorder = recorder
        node._key = name
        node._start = 0
        node._details = None
        if op or inputs is not _NOTHING or outputs is not _NOTHING or flops is not None:
            describe_node(node, op, inputs, outputs, flops)
        return node

    def iterate(self, batches: Iterable[_Batch]) -> TimedInput[_Batch]:
        """Yield the same `batches`, and count the wait for each one towards the step that uses it."""
        return TimedInput(self._recorder, batches)

    def save(self, device: str, node_exec_stats: "NodeExecStats") -> None:
        """Add a record that an executor timed itself to the current step.

        `node_exec_stats` is our `NodeExecStats` or TensorFlow's, and `device` names the device on which it ran.
        """
        from stepstats.formats.tensorflow.step_stats_reader import check_times
        from stepstats.protos import StepStats

        if getattr(getattr(node_exec_stats, "DESCRIPTOR", None), "name", None) != "NodeExecStats":
            raise TypeError(f"save() takes a NodeExecStats, not {type(node_exec_stats).__name__}")
        check_times(node_exec_stats)
        message = StepStats()
        message.dev_stats.add(device=device).node_stats.add().ParseFromString(node_exec_stats.SerializeToString())
        self._recorder.save(message.SerializeToString())

    def save_thread_name(self, device: str, thread_id: int, name: str) -> None:
        """Give a `name` to a `thread_id` in the records of `device` that `save()` got in the current step."""
        from stepstats.protos import StepStats

        message = StepStats()
        message.dev_stats.add(device=device).thread_names[thread_id] = name
        self._recorder.save(message.SerializeToString())

    def close(self) -> None:
        """Stop recording, wait for the GPU's last records, and close the log. The results stay available."""
        self._finalizer.detach()
        self._recorder.error_at_exit = self._recorder.error_at_exit or sys.exc_info()[0]  # As in a `finally` clause.
        self._recorder.close()

    # Results

    @property
    def log_path(self) -> Path | None:
        """This process's log. Asking for it waits, for at most a second, until the file is up to date."""
        if (log := self._recorder.store.log) is None:
            return None
        with self._recorder.lock:
            log.flush()
        return log.path

    @property
    def late_records(self) -> int:
        """How many steps, nodes and saved records came after the collector had stopped."""
        return self._recorder.late_records

    def trace(self) -> Trace:
        """Return the run so far: all of it if there is a run folder, and otherwise the window of recent steps."""
        self._recorder.flush()
        return self._recorder.store.whole()

    def summary(self) -> "Summary":
        """The verdict, the advice and the figures of `trace()`. This does not stop the recording."""
        from stepstats.analysis.summary.build import summarize

        summary = summarize(self.trace())
        if not self._recorder.store.has_everything:
            summary.messages.append(f"this covers only the latest {summary.steps:,} steps, which are still in memory")
        return summary

    def metrics(self, steps: int = 50) -> dict[str, float]:
        """The mean figures of this process's latest `steps`, as a flat dict for an experiment tracker.

        It reads no file and never waits for the GPU. What was not measured is left out, so at first it is empty.
        """
        from stepstats.analysis.summary.metrics import flat_metrics

        if not isinstance(steps, int) or steps < 1:
            raise ValueError(f"steps must be a whole number of at least 1, not {steps!r}")
        try:
            return flat_metrics(self._recorder.store.latest_steps(steps, self._recorder.usual_size))
        except Exception as error:  # It is called in training loops, which our failure must not stop.
            self._recorder.report_failure(error)
            return {}

    def memory_report(self) -> MemoryReport:
        """Return a report of which nodes own the memory that is in use now. Print it to read it."""
        recorder = self._recorder
        with recorder.lock:
            return recorder.memory.report(open_frame(recorder.current))

    def finalize(self) -> "StepStats":
        """Stop recording, and return the records as a `StepStats` message. Later calls return the same message."""
        from stepstats.formats.tensorflow.step_stats_writer import StepStatsWriter

        self.close()
        if self._step_stats is None:
            recorder, store = self._recorder, self._recorder.store
            is_small = store.log is not None and store.log.size <= _MAX_LOG_BYTES_IN_STEP_STATS
            trace = store.whole() if is_small else store.recent()
            if store.evicted_frames and not (is_small and store.has_everything):
                where = "the log and the cost model cover" if store.has_everything else "the cost model covers"
                message = f"finalize() returns only the latest {len(trace.spans)} nodes; {where} the whole run"
                recorder.journal.report("window", message)
            writer = StepStatsWriter()
            writer.add(trace, self._current_cost_model().gpus(trace.process.rank) if len(trace.device_events) else {})
            self._step_stats = writer.message
        return self._step_stats

    def run_metadata(self, step: int = -1) -> "RunMetadata":
        """Return one step's records as `RunMetadata`, with the cost graph of the run so far.

        A negative `step` counts from the end. If no step was ever opened, all records form one step. This does not
        stop the recording.
        """
        from stepstats.formats.tensorflow.run_metadata import select_step, to_run_metadata

        self._recorder.flush()
        store = self._recorder.store
        selected = None
        if store.evicted_frames:  # The window can spare us reading the whole log, if it has all of that step.
            with contextlib.suppress(IndexError):
                selected = select_step([store.recent()], step)
        if not selected or not len(selected[0].steps) or selected[0].steps["incomplete"].any():
            selected = select_step([store.whole()], step)
        model = self._current_cost_model()
        return to_run_metadata(selected, model.gpus, model.cost_graph())

    def graph(self, step: int | None = None) -> "GraphDef":
        """Return the nodes and edges of one `step` as a `GraphDef`. The default is the latest step that has ops."""
        from stepstats.formats.tensorflow.op_graph import to_graph
        from stepstats.formats.tensorflow.run_metadata import step_with_graph

        trace = step_with_graph(self.trace(), step)
        return to_graph(trace, self._current_cost_model().gpus(trace.process.rank))

    def op_log(self, step: int | None = None) -> "OpLogProto":
        """Return each node's FLOPs, phase and call stack, which tfprof needs. `step` is as in `graph()`."""
        from stepstats.formats.tensorflow.op_graph import to_op_log
        from stepstats.formats.tensorflow.run_metadata import step_with_graph

        return to_op_log(step_with_graph(self.trace(), step))

    def op_table(self) -> "list[OpSummary]":
        """Return the time and FLOPs of each type of op, heaviest first, in the latest complete detailed step."""
        from stepstats.analysis.totals.ops import summarize_ops

        self._recorder.flush()
        for number, start in reversed(self._recorder.detailed_steps.copy()):
            trace = self._recorder.store.since(start).select_steps(np.array([number]))
            if len(trace.steps) and not trace.steps["incomplete"].any() and (table := summarize_ops([trace])):
                return table
        return summarize_ops([self.trace()])

    def build_cost_model(
        self, graph: "GraphDef | None" = None, manager: "CostModelManager | None" = None
    ) -> "CostModel":
        """Stop recording, and return a `CostModel` with each node's cost over the whole run.

        With a `graph`, the model covers that graph's nodes. With a `manager`, this run is added, once, to the model
        that the manager holds for `graph`.
        """
        from stepstats.analysis.costs.model import CostModel

        self.close()
        own = self._current_cost_model()
        if graph is None and manager is None:
            return own
        model = CostModel(graph) if manager is None else manager.model(graph)
        with self._recorder.lock:
            if model not in self._merged_into:
                self._merged_into.add(model)
                model.merge(own.totals)
        return model

    def _current_cost_model(self) -> "CostModel":
        from stepstats.analysis.costs.model import CostModel

        store = self._recorder.store
        cached, frames = self._cost_model, store.frames
        if cached is None or cached[0] != frames:
            self._cost_model = cached = frames, CostModel(totals=store.totals())
        return cached[1]

    # Copies

    def __reduce__(self) -> tuple[Any, ...]:
        """A dataset that holds the collector is pickled for each spawned worker, which must record nothing."""
        return _silent_collector, ()

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self


def check_options(
    *,
    level: str = "auto",
    budget: float = 0,
    rank: int | None = None,
    window: int = 1,
    gpu_buffer_bytes: int = 1,
    model: object = None,
    detach: bool = False,
    frameworks: bool = True,
    daemon: bool = False,
) -> None:
    """Raises what StepStatsCollector would, for a caller that will make one only later."""
    if level != "auto":
        _parse_level(level, "auto, ")
    if not 0 <= budget <= 1:
        raise ValueError(f"budget is a share of wall time, from 0 to 1, not {budget!r}")
    for name, value, least in (
        ("rank", rank or 0, 0),
        ("window", window, 1),
        ("gpu_buffer_bytes", gpu_buffer_bytes, 1),
    ):
        if not isinstance(value, int) or value < least:
            raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")


def _silent_collector() -> StepStatsCollector:
    collector = StepStatsCollector(level="steps", frameworks=False)
    collector._recorder.silence()
    return collector


def _is_importing_main_in_worker() -> bool:
    """A spawned worker imports the script again, and so repeats a collector that is made at its top level."""
    module = sys.modules.get("multiprocessing.process")
    return module is not None and getattr(module.current_process(), "_inheriting", False)


def _parse_level(name: str, other_choices: str = "") -> Level:
    if name not in _LEVELS:
        raise ValueError(f"level must be one of {other_choices}{', '.join(_LEVELS)}, not {name!r}")
    return _LEVELS[name]
