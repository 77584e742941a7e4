"""Advice about debugging switches that were left on."""

from stepstats import text
from stepstats.analysis.advice.evidence import Evidence
from stepstats.analysis.advice.registry import Advice, rule
from stepstats.analysis.totals.split import BUSY_PARTS
from stepstats.trace.cause_notes import SwitchNote
from stepstats.trace.own_code import stack_frames

_NAN_CHECKS = "aten.isnan", "aten._is_any_true", "aten._local_scalar_dense"
# What each switch does, and how to turn it off.
_SWITCHES = {
    "anomaly_mode": (
        "autograd's anomaly mode takes a stack trace for every op, and checks every gradient",
        "Remove the call of set_detect_anomaly or detect_anomaly.",
    ),
    "launch_blocking": ("CUDA_LAUNCH_BLOCKING makes the host wait for every kernel", "Unset CUDA_LAUNCH_BLOCKING."),
    "no_memory_caching": (
        "PYTORCH_NO_CUDA_MEMORY_CACHING sends every allocation to the driver",
        "Unset PYTORCH_NO_CUDA_MEMORY_CACHING.",
    ),
    "cuda_sanitizer": ("TORCH_CUDA_SANITIZER checks every op for races", "Unset TORCH_CUDA_SANITIZER."),
    "distributed_debug": (
        "TORCH_DISTRIBUTED_DEBUG=DETAIL adds a barrier and a check to every collective",
        "Unset TORCH_DISTRIBUTED_DEBUG.",
    ),
    "torch_profiler": (
        "torch.profiler records every op of the run, and keeps the records in memory",
        "Remove the profiler, or give it a schedule of a few steps.",
    ),
    "memory_history": (
        "PyTorch's memory history takes a stack trace for every allocation",
        "Remove the call of _record_memory_history.",
    ),
    "tracemalloc": ("tracemalloc records every allocation of Python's", "Do not start tracemalloc."),
    "python_profiler": ("a profiler such as cProfile runs at every call of a function", "Run without the profiler."),
    "python_tracer": ("a debugger or a coverage tool traces Python's code", "Run without it."),
}


@rule
def debugging_switches(run: Evidence) -> Advice | None:
    notes: dict[str, SwitchNote] = {
        each["name"]: each
        for process in run.latest_processes
        for each in process.note("switches") or ()
        if each["name"] in _SWITCHES
    }
    if not notes:
        return None
    savings = [saving for each in notes.values() if (saving := _saving(run, each)) is not None]
    evidence = "; ".join(_SWITCHES[name][0] for name in notes)
    if (anomaly := notes.get("anomaly_mode")) and anomaly["cost_ns"]:
        evidence += f"; the stack traces alone take {text.duration(anomaly['cost_ns'])} a step"
    remedy = " ".join(_SWITCHES[name][1] for name in notes)
    stack = stack_frames(next((each["stack"] for each in notes.values() if each["stack"]), []))
    saving = max(savings, default=None)
    return Advice("debug_switch", "Debugging is left on", saving, evidence, remedy, stack, is_urgent=True)


def _saving(run: Evidence, switch: SwitchNote) -> int | None:
    if switch["name"] == "launch_blocking" and run.split_of == "gpu":
        # The host and the GPU now take turns. Without the switch, the shorter of the two hides behind the longer.
        busy = sum(run.gpu_split[part] for part in BUSY_PARTS)
        return min(busy, run.step_ns - busy)
    if switch["name"] == "anomaly_mode" and switch["cost_ns"]:
        op_times = run.details.ops.ops.mean().time_ns
        checks_ns = min(sum(op_times[op] for op in _NAN_CHECKS), run.host_split.get("backward", 0))
        return round(switch["cost_ns"] + checks_ns)
    return switch["cost_ns"]
