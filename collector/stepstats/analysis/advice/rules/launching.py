"""Advice for a GPU that waits for the host."""

from stepstats import text
from stepstats.analysis.advice.evidence import Evidence
from stepstats.analysis.advice.registry import Advice, rule


@rule
def launch_bound(run: Evidence) -> Advice | None:
    timeline = run.timeline
    if not timeline.launches or run.is_timeline_inflated:
        return None
    idle, each = run.gpu_split["idle_launch"], timeline.launched_ns / timeline.launches
    evidence = (
        f"the GPU waits {text.duration(idle)} a step for the host, "
        f"which launches {timeline.launches:,.0f} kernels of {text.duration(each)} on average"
    )
    if timeline.replayed_kernels:
        remedy = "Move more of the step into the part that is replayed, or use a larger batch or less Python."
    elif timeline.compiled_kernels:
        remedy = 'Compile with mode="reduce-overhead", or use a larger batch or less Python in the step.'
    else:
        remedy = 'Use CUDA graphs or torch.compile(mode="reduce-overhead"), a larger batch, or less Python in the step.'
    return Advice("launch", "Launch-bound", idle, evidence, remedy)


@rule
def hidden_synchronisation(run: Evidence) -> Advice | None:
    if not (places := run.timeline.sync_ns_by_place) or run.is_timeline_inflated:
        return None
    blocked, calls = text.duration(sum(places.values())), round(run.timeline.syncs, 1)
    evidence = f"the host waits for the GPU for {blocked} a step, in {calls:,g} of its calls"
    if place := max(places, key=places.__getitem__):
        evidence += f", longest in {place}"
    remedy = "Keep values on the GPU: .item(), .cpu(), print() and a tensor in an `if` each wait for all queued work."
    return Advice("sync", "Hidden synchronisation", run.gpu_split["idle_sync"], evidence, remedy)


@rule
def pageable_copies(run: Evidence) -> Advice:
    size = text.size(run.timeline.pageable_bytes)
    evidence = f"{size} a step goes to or from pageable memory with no kernel running"
    remedy = "Use pin_memory=True, and .to(device, non_blocking=True)."
    return Advice("pageable", "Pageable copies", round(run.timeline.pageable_ns), evidence, remedy)
