"""Compares the ranks of a run: which one the others wait for, and why."""

import dataclasses
import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property

from stepstats.analysis.steps.imbalance import Imbalance, imbalance
from stepstats.analysis.steps.issuing import last_to_issue, work_before_waiting
from stepstats.analysis.steps.lateness import LateRank, least_waiting, suspects
from stepstats.analysis.totals.run import ProcessTotals
from stepstats.trace.cause_notes import PipelineNote
from stepstats.trace.model import UNKNOWN
from stepstats.trace.table import Table

_LATE_SHARE = 0.1
_MARKEDLY_MORE = 1.15
_EXPLAINING_SHARE = 1 / 3


class Ranks:
    """Those of the last launch that had several."""

    def __init__(self, processes: Sequence[ProcessTotals]) -> None:
        launches: defaultdict[int, dict[int, ProcessTotals]] = defaultdict(dict)
        seen: Counter[int] = Counter()
        for each in processes:
            if each.turns.steps:
                launches[seen[each.process.rank]][each.process.rank] = each
                seen[each.process.rank] += 1
        self.all = next((launch for launch in reversed(launches.values()) if len(launch) > 1), {})
        self.pipeline: PipelineNote | None = next(
            filter(None, (each.note("pipeline") for each in self.all.values())), None
        )

    @cached_property
    def grid(self) -> list[list[int]]:
        """Each replica's ranks, by stage. A replica is left out unless all of its ranks have records."""
        if self.pipeline is None:
            return [[rank] for rank in self.all]
        notes = {rank: note for rank, each in self.all.items() if (note := each.note("pipeline"))}
        replicas = sorted({tuple(note["ranks"]) for note in notes.values()})
        whole = (each for each in replicas if len(each) == len(self.pipeline["ranks"]) > 0 and set(each) <= set(notes))
        return [sorted(each, key=lambda rank: notes[rank]["stages"][0]) for each in whole]

    @cached_property
    def imbalance(self) -> Imbalance | None:
        chunks = self.pipeline["microbatches"] * len(self.pipeline["stages"]) if self.pipeline else 1
        return imbalance(self.grid, self._work, chunks) if self.grid else None

    @cached_property
    def late(self) -> LateRank | None:
        for late in self._suspects():
            if late.delay_ns >= _LATE_SHARE * self.all[late.rank].turns.mean().period_ns:
                return dataclasses.replace(late, cause=late.cause or self._cause(late))
        return None

    def peers(self, rank: int) -> list[int]:
        """The other ranks that should take as long as this one."""
        stage = next((replica.index(rank) for replica in self.grid if rank in replica), 0)
        return [replica[stage] for replica in self.grid if replica[stage] != rank]

    def times(self, rank: int, part: str) -> tuple[float, float]:
        """What a part of the step takes on this rank, and on its median peer. Waiting is left out where we can."""
        ranks = rank, *self.peers(rank)
        if part in ("forward", "backward") and all(len(self._work[each]) for each in ranks):
            own, *others = (float(self._work[each][part].mean()) for each in ranks)
        else:
            own, *others = (float(self.all[each].turns.split()[part]) for each in ranks)
        return own, statistics.median(others or [own])

    def flops_ratio(self, rank: int) -> float | None:
        """Its FLOPs over those of its median peer, in their latest `ops` steps."""
        usual = statistics.median([self.all[each].flops for each in self.peers(rank)] or [0])
        return self.all[rank].flops / usual if usual and self.all[rank].flops else None

    @cached_property
    def _work(self) -> dict[int, Table]:
        """The `forward` and `backward` of the steps in which they can be told from waiting."""

        def work(process: ProcessTotals) -> Table:
            if len(process.gpu_work) or process.note("gpu_name"):
                return process.gpu_work
            if self.pipeline is None:
                return work_before_waiting(process.issued)
            signs = process.signs  # A stage waits between its passes, and not inside them.
            return signs.take((signs["forward"] != UNKNOWN) & (signs["backward"] != UNKNOWN))

        return {rank: work(each) for rank, each in self.all.items()}

    def _suspects(self) -> Iterable[LateRank]:
        if self.pipeline and (found := self.imbalance):  # Its ranks reach each point at different times by design.
            if found.slow_rank_saving_ns >= found.stage_saving_ns:
                return [LateRank(found.slow_rank, found.slow_rank_saving_ns)]
            heaviest = found.stage_ns.index(max(found.stage_ns))
            return [LateRank(self.grid[0][heaviest], found.stage_saving_ns, "stage")]
        waiting = {rank: time for rank, each in self.all.items() if (time := each.communication.mean().time_ns)}
        if late := least_waiting(waiting):
            return [late]
        is_ddp_on_cpu = all(
            not each.note("gpu_name")
            and any(call["node"].startswith("communication/") for call in each.note("collectives") or ())
            for each in self.all.values()
        )
        signs = {rank: each.signs for rank, each in self.all.items()}
        issued = {rank: each.issued for rank, each in self.all.items()}
        machines = {rank: each.process.machine for rank, each in self.all.items()}
        return itertools.chain(filter(None, [last_to_issue(issued, machines)]), suspects(signs, is_ddp_on_cpu))

    def _cause(self, late: LateRank) -> str | None:
        times = {part: self.times(late.rank, part) for part in self.all[late.rank].turns.split()}
        excess = {part: own - usual for part, (own, usual) in times.items()}
        # One slow line shows in one pass. A slow machine, or more data, slows both by a similar factor.
        factors = [own / usual for own, usual in (times["forward"], times["backward"]) if usual]
        if len(factors) == 2 and min(factors) >= max(_MARKEDLY_MORE, max(factors) / 2):
            cause = "more_work" if (self.flops_ratio(late.rank) or 1) >= _MARKEDLY_MORE else "machine"
            excess[cause] = excess.pop("forward") + excess.pop("backward")
        cause = max(excess, key=excess.__getitem__)
        return cause if excess[cause] >= _EXPLAINING_SHARE * late.delay_ns else None
