"""Advice about memory: running out of it, leaking it, and an allocator that struggles."""

from stepstats import text
from stepstats.analysis.advice.evidence import Evidence
from stepstats.analysis.advice.registry import Advice, rule
from stepstats.analysis.totals.run import ProcessTotals
from stepstats.trace.cause_notes import AllocatorNote, HoldingsNote, LeakNote, OutOfMemoryNote
from stepstats.trace.own_code import stack_frames

_SHOWN_OWNERS = 4
_LEAST_RETRIES, _LEAST_RETRIES_A_STEP = 3, 0.02
_FRAGMENTED_SHARE = 0.15
_THE_REST = "activations and other tensors"
_EXPANDABLE = "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or keep the shapes of batches the same."
_SMALLER_BATCH = "Use a smaller batch with gradient accumulation, activation checkpointing, or 16-bit precision."


@rule
def out_of_memory(run: Evidence) -> Advice | None:
    if (process := run.out_of_memory) is None:
        return None
    failure: OutOfMemoryNote = process.note("out_of_memory")
    holdings: HoldingsNote | None = _holdings(process, failure)
    requested, owners = failure["requested_bytes"], _owners(run, process, holdings)
    evidence = f"step {max(process.notes['out_of_memory'].step, 0)} of rank {process.process.rank} "
    evidence += f"asked for {text.size(requested)} more" if requested else "could not allocate"
    evidence += " on the GPU" if failure["is_on_gpu"] else " on the host"
    if largest := sorted(owners, key=owners.__getitem__, reverse=True)[:_SHOWN_OWNERS]:
        evidence += "; the owners are " + ", ".join(f"{name} ({text.size(owners[name])})" for name in largest)
    unused = (holdings["reserved_bytes"] or 0) - (holdings["in_use_bytes"] or 0) if holdings else 0
    stack, leak = failure["stack"], process.note("leak")
    if leak and (leak["memory"] == "gpu") == failure["is_on_gpu"]:
        evidence += f"; {_leak_evidence(leak)}"
        remedy, stack = _leak_remedy(leak), leak["stack"] or stack
    elif holdings and requested and unused >= max(requested, _FRAGMENTED_SHARE * (holdings["reserved_bytes"] or 0)):
        evidence += f"; {text.size(unused)} is reserved and free, but in pieces that are too small"
        remedy = _EXPANDABLE
    elif requested and requested > sum(owners.values()):
        remedy = "That one tensor is larger than all of these: compute it in parts, or use a smaller batch."
    elif holdings and 2 * sum(holdings["by_kind"].values()) > sum(owners.values()):
        remedy = "Most of it does not depend on the batch: shard the model with FSDP, or train fewer parameters."
    else:
        remedy = _SMALLER_BATCH
    return Advice("out_of_memory", "Out of memory", None, evidence, remedy, stack_frames(stack), is_urgent=True)


@rule
def leak(run: Evidence) -> Advice | None:
    leaks: list[LeakNote] = [note for each in run.latest_processes if (note := each.note("leak"))]
    if not leaks or run.out_of_memory:
        return None
    worst = max(leaks, key=lambda each: each["bytes_per_step"])
    stack = stack_frames(worst["stack"])
    return Advice("leak", "Memory leak", None, _leak_evidence(worst), _leak_remedy(worst), stack, is_urgent=True)


@rule
def allocator_retries(run: Evidence) -> Advice | None:
    noted = [(note, each.steps) for each in run.latest_processes if (note := each.note("allocator"))]
    often: list[AllocatorNote] = [
        note for note, steps in noted if note["retries"] >= max(_LEAST_RETRIES, _LEAST_RETRIES_A_STEP * steps)
    ]
    if not often or run.out_of_memory:
        return None
    worst = max(often, key=lambda each: each["retries"])
    evidence = (
        f"{worst['retries']:,} times in {text.counted(worst['steps'], 'step')}, PyTorch's allocator found no room, "
        f"waited for the GPU and emptied its cache; it reserved up to {text.size(worst['reserved_bytes'])} "
        f"for at most {text.size(worst['peak_bytes'])} in use"
    )
    remedy = _SMALLER_BATCH
    if worst["reserved_bytes"] - worst["peak_bytes"] >= _FRAGMENTED_SHARE * worst["reserved_bytes"]:
        evidence += f", and up to {text.size(worst['split_bytes'])} was free inside blocks that were partly used"
        remedy = _EXPANDABLE
    stack = stack_frames(worst["stack"])
    return Advice("allocator", "The allocator retries", None, evidence, remedy, stack, is_urgent=True)


def _holdings(process: ProcessTotals, failure: OutOfMemoryNote) -> HoldingsNote | None:
    """Those of the memory that ran out, when it did."""
    note = process.notes.get("holdings")
    if note is None or note.step != process.notes["out_of_memory"].step:
        return None
    holdings: HoldingsNote = note.body
    return holdings if (holdings["in_use_bytes"] is not None) == failure["is_on_gpu"] else None


def _owners(run: Evidence, process: ProcessTotals, holdings: HoldingsNote | None) -> dict[str, int]:
    """By kind if PyTorch told us, and otherwise by node."""
    if holdings and holdings["by_kind"]:
        owners = dict(holdings["by_kind"])
        owners[_THE_REST] = (holdings["in_use_bytes"] or 0) - sum(owners.values())
    else:
        reports = [each for each in run.details.memory_reports if each["rank"] == process.process.rank]
        allocators = reports[-1]["allocators"] if reports else []
        owners = {name: size for each in allocators for name, size in each["owners"].items()}
    return {name: size for name, size in owners.items() if size > 0}


def _leak_evidence(leak: LeakNote) -> str:
    memory = "the GPU's memory" if leak["memory"] == "gpu" else "the host's memory"
    evidence = f"{memory} grows by {text.size(leak['bytes_per_step'])} a step, to {text.size(leak['in_use_bytes'])}"
    if leak["holder"]:
        evidence += f", and `{leak['holder']}` grows with it"
    if leak["holds_graph"]:
        evidence += " and keeps each step's autograd graph alive"
    return evidence


def _leak_remedy(leak: LeakNote) -> str:
    if leak["holds_graph"]:
        return "Keep value.detach() there, or compute the value under torch.no_grad()."
    if leak["holder"]:
        return f"Empty `{leak['holder']}` now and then, limit its length, or keep only a summary in it."
    return "No variable of yours grows with it, so look for a cache in a library or a closure that is filled each step."
