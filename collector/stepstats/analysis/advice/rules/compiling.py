"""Advice about torch.compile and JAX's compiler."""

from collections import Counter

from stepstats import text
from stepstats.analysis.advice.evidence import Evidence
from stepstats.analysis.advice.registry import WORTHWHILE_SHARE, Advice, rule
from stepstats.trace.own_code import stack_frames

_REMEDIES = {
    "shape": "Compile with dynamic=True, or mark that dimension with mark_dynamic, or pad every batch to one shape.",
    "type": "Give it tensors of the same type, device and requires_grad in every call.",
    "value": "Pass what changes as a tensor, or use it outside the compiled code.",
    "object": "Make that object once, outside the loop.",
    "mode": "Call the compiled code in one mode, or compile a function for each mode.",
    "other": "Run with TORCH_LOGS=recompiles to see the guard.",
}


@rule
def recompiling(run: Evidence) -> Advice | None:
    noted = run.details.recompilations
    has_hit_limit = any(each["hit_limit"] for each in noted)
    if not run.recompiling_ns and not has_hit_limit:
        return None
    steps, time = run.details.recompiling_steps, text.duration(run.details.recompiling_ns)
    evidence = f"{steps:,} steps after warm-up compiled, for {time} in all"
    if not noted:
        remedy = "Pad to a few fixed shapes. TORCH_LOGS=recompiles or JAX_LOG_COMPILES=1 says why."
        return Advice("recompiles", "Recompiling", run.recompiling_ns, evidence, remedy)

    # One recompilation for each cause is how PyTorch learns of a dynamic shape, or of evaluation.
    repeats = Counter((each["rank"], each["compile_id"].partition("/")[0], each["cause"]) for each in noted)
    repeated = [
        each for each in noted if repeats[each["rank"], each["compile_id"].partition("/")[0], each["cause"]] > 1
    ]
    if not repeated:
        return None
    costs: Counter[str] = Counter()
    for each in repeated:
        costs[each["cause"]] += each["duration_ns"]
    dearest = [each for each in reversed(repeated) if each["cause"] == costs.most_common(1)[0][0]]
    latest = max(dearest, key=lambda each: bool(each["stack"]))
    evidence += f"; PyTorch's reason: {latest['reason']}"
    saving: int | None = run.recompiling_ns
    if has_hit_limit:
        evidence += "; it has reached its limit on recompiling, so new cases run uncompiled"
        if run.recompiling_ns < WORTHWHILE_SHARE * run.step_ns:
            saving = None  # What the compiled code would gain is not known.
    return Advice(
        "recompiles", "Recompiling", saving, evidence, _REMEDIES[latest["cause"]], stack_frames(latest["stack"])
    )


@rule
def graph_breaks(run: Evidence) -> Advice | None:
    """A function that calls backward() is always split there, and nothing can be done about it."""
    if not (breaks := [each for each in run.graph_breaks if "backward" not in each["reason"]]):
        return None
    evidence = f"torch.compile splits its graph at {text.counted(len(breaks), 'line')} of yours"
    evidence += f"; PyTorch's reason for the first: {breaks[0]['reason']}"
    remedy = "Move that line out of the compiled code, or write it with tensor operations such as torch.where."
    return Advice("graph_breaks", "Graph breaks", None, evidence, remedy, stack_frames(breaks[0]["stack"]))
