"""Advice for ranks that wait for each other."""

from stepstats import text
from stepstats.analysis.advice import sampled
from stepstats.analysis.advice.evidence import Evidence
from stepstats.analysis.advice.registry import Advice, rule
from stepstats.analysis.lines.causes import excess
from stepstats.trace.own_code import stack_frames

_SAME_CAUSE_CORRELATION = 0.9
_NOTICEABLE_SHARE = 0.05
_WITHOUT_BUBBLE = "ZeroBubble", "DualPipe"
_PLACES = {
    "forward": "in forward",
    "backward": "in backward",
    "optimizer": "in the optimizer",
    "between_steps": "between steps",
    "other": "in the rest of the step",
}


@rule
def late_rank(run: Evidence) -> Advice | None:
    if (late := run.late_rank) is None or late.cause == "stage":
        return None
    evidence = f"the other ranks wait {text.duration(late.delay_ns)} a step for it"
    remedy = "Find out what it does that the other ranks do not."
    if late.cause == "input":
        own, usual = map(text.duration, run.ranks.times(late.rank, "input"))
        evidence += f"; it waits {own} for its batch, and they wait {usual}"
        remedy = "Find out why its data loads more slowly than theirs."
    elif late.cause in _PLACES:
        own, usual = map(text.duration, run.ranks.times(late.rank, late.cause))
        evidence += f"; it works for {own} {_PLACES[late.cause]}, and they work for {usual}"
        remedy = f"Take what only this rank does {_PLACES[late.cause]} off the step's path, or do it less often."
    elif late.cause:
        passes = [run.ranks.times(late.rank, part) for part in ("forward", "backward")]
        evidence += "; its forward takes {:.1f} times as long as theirs, and its backward {:.1f} times".format(
            *(own / usual for own, usual in passes)
        )
        if (flops := run.ranks.flops_ratio(late.rank)) is not None:
            evidence += f", for {flops:.1f} times their FLOPs"
        remedy = "Its machine is slow: check its clocks, its cooling and what else runs there, or replace it."
        if late.cause == "more_work":
            remedy = "It is given longer sequences or larger batches: share the tokens evenly between the ranks."
    advice = Advice("late_rank", f"Rank {late.rank} is late", late.delay_ns, evidence, remedy)
    ranks = {each.rank: each for each in run.sampled}
    found = excess(ranks[late.rank], [ranks[peer] for peer in run.ranks.peers(late.rank)])
    if found and found[1] >= late.delay_ns / 2:
        advice.evidence += f"; there, {sampled.spends(found[0])}"
        advice.stack = found[0].line.own_stack
        if late.cause not in ("machine", "more_work"):
            advice.remedy = "Spread the work of this line over all ranks, or do it less often."
    return advice


@rule
def uneven_lengths(run: Evidence) -> Advice | None:
    found = run.ranks.imbalance
    if found is None or found.correlation is None or found.correlation < _SAME_CAUSE_CORRELATION:
        return None
    if found.data_saving_ns < _NOTICEABLE_SHARE * run.step_ns:
        return None
    evidence = (
        "each step waits for whichever rank has the most to compute: forward and backward rise and fall together "
        f"(correlation {found.correlation:.2f})"
    )
    remedy = "Give the ranks batches of similar length in each step, by grouping samples by length or by packing them."
    return Advice("uneven_lengths", "Uneven sequence lengths", found.data_saving_ns, evidence, remedy)


@rule
def heavy_stage(run: Evidence) -> Advice | None:
    found, pipeline = run.ranks.imbalance, run.ranks.pipeline
    if found is None or pipeline is None or found.stage_saving_ns < _NOTICEABLE_SHARE * run.step_ns:
        return None
    heaviest, lightest = max(found.stage_ns), min(found.stage_ns)
    stage = found.stage_ns.index(heaviest)
    evidence = f"it computes for {text.duration(heaviest)} a step, and the lightest stage for {text.duration(lightest)}"
    surplus = 1 - sum(found.stage_ns) / len(found.stage_ns) / heaviest
    remedy = f"Move about {surplus:.0%} of its work to the other stages. `stepstats place` can plan the split."
    title, stack = f"Pipeline stage {stage} is heavy", stack_frames(pipeline["split_stack"])
    return Advice("heavy_stage", title, found.stage_saving_ns, evidence, remedy, stack)


@rule
def pipeline_bubble(run: Evidence) -> Advice | None:
    """A slow rank or stage also leaves the others idle, so that comes first."""
    found, pipeline = run.ranks.imbalance, run.ranks.pipeline
    if (
        found is None
        or pipeline is None
        or run.late_rank
        or any(map(pipeline["schedule"].__contains__, _WITHOUT_BUBBLE))
    ):
        return None
    count, heaviest = pipeline["microbatches"], max(found.stage_ns)
    bubble = min((sum(found.stage_ns) - heaviest) / (count * len(pipeline["stages"])), run.step_ns - heaviest)
    if bubble / 2 < max(_NOTICEABLE_SHARE * run.step_ns, found.data_saving_ns):
        return None
    evidence = (
        f"with {len(found.stage_ns)} ranks and micro-batches set to {count}, even the busiest stage idles "
        f"for {text.duration(bubble)} a step while the pipeline fills and drains"
    )
    remedy = f"Use {2 * count} micro-batches, or an interleaved or zero-bubble schedule."
    stack = stack_frames(pipeline["schedule_stack"])
    return Advice("bubble", "Pipeline bubble", round(bubble / 2), evidence, remedy, stack)
