"""The private names through which we read what PyTorch knows about its own troubles. See also torch_private.py.

A release that lacks one of them gives an empty answer, since the rest of the record does not depend on these.
"""

import pickle
import sys
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import Any, NamedTuple


class Compilation(NamedTuple):
    id: str  # "3/1" is the first recompilation of the fourth function.
    began_us: int
    duration_ns: int
    reason: str  # PyTorch's own words. They can hold the program's data.
    was_refused: bool  # The function has reached the limit on recompilations, and runs uncompiled.


def compilations() -> Iterator[Compilation]:
    """PyTorch keeps only the latest 64."""
    latest = getattr(sys.modules.get("torch._dynamo.utils"), "get_compilation_metrics", list)
    for each in latest():
        if reason := getattr(each, "recompile_reason", None):
            was_refused = each.co_name is None and each.fail_type is not None
            duration_ns = (each.duration_us or 0) * 1000
            yield Compilation(str(each.compile_id), each.start_time_us or 0, duration_ns, str(reason), was_refused)


def graph_breaks() -> list[Any]:
    """Each has a `reason`, which can hold the program's data, and a `user_stack`."""
    return getattr(sys.modules.get("torch._dynamo.utils"), "graph_break_reasons", [])


def compile_start_callbacks() -> list[Callable[..., None]]:
    """The list that PyTorch calls. Resetting the compiler empties it."""
    handler = getattr(sys.modules.get("torch._dynamo.callback"), "callback_handler", None)
    return getattr(handler, "start_callbacks", [])


def is_profiler_on() -> bool:
    return bool(getattr(sys.modules.get("torch.autograd.profiler"), "_is_profiler_enabled", False))


def is_memory_history_on() -> bool:
    torch = sys.modules["torch"]
    return torch.cuda.is_initialized() and bool(getattr(torch._C, "_cuda_isHistoryEnabled", bool)())


def anomaly_stack_function() -> tuple[ModuleType | None, str]:
    """The owner and name of the function that anomaly mode calls for each autograd node."""
    return sys.modules.get("torch.fx.traceback"), "format_stack"


def waiting_functions() -> Iterator[tuple[Any, str, str]]:
    """Functions that wait for the GPU: the owner, the name, and what the user knows it as."""
    torch = sys.modules["torch"]
    for owner, name, label in (
        (torch._C, "_cuda_synchronize", "torch.cuda.synchronize()"),
        (torch._C, "_accelerator_synchronizeDevice", "torch.accelerator.synchronize()"),
        (torch._C, "_cuda_emptyCache", "torch.cuda.empty_cache()"),
        (torch.cuda.Stream, "synchronize", "Stream.synchronize()"),
        (torch.cuda.Event, "synchronize", "Event.synchronize()"),
    ):
        if hasattr(owner, name):
            yield owner, name, label


def older_node(node: Any) -> Any:
    """The oldest of the autograd nodes that this one takes its inputs from, or None."""
    inputs = [each for each, _ in node.next_functions if each is not None]
    return min(inputs, key=lambda each: each._sequence_nr(), default=None)


def gloo_collectives() -> list[tuple[str, int, int]]:
    """From the Flight Recorder: each collective's group, its number there, and the wall time when it was issued."""
    dump = getattr(getattr(sys.modules["torch"]._C, "_distributed_c10d", None), "_dump_fr_trace", None)
    if dump is None:
        return []
    entries = pickle.loads(dump(True, False, False)).get("entries", ())  # With entries, without stacks, also finished.
    return [
        (each["process_group"][0], each["collective_seq_id"], each["time_created_ns"])
        for each in entries
        if not each["is_p2p"] and each["profiling_name"].startswith("gloo:")
    ]


class Pipeline(NamedTuple):
    schedule: str
    microbatches: int
    stages: list[Any]  # Those of this rank.


def running_pipeline(frame: FrameType | None) -> Pipeline | None:
    """The schedule of torch.distributed.pipelining that is among this frame's callers."""
    file = getattr(sys.modules.get("torch.distributed.pipelining.schedules"), "__file__", None)
    while frame and file:
        if frame.f_code.co_filename == file and frame.f_code.co_name == "step":
            schedule = frame.f_locals["self"]
            stages = getattr(schedule, "_stages", None) or [schedule._stage]
            return Pipeline(type(schedule).__name__, schedule._n_microbatches, stages)
        frame = frame.f_back
    return None
