"""Notes what is needed to compare ranks: when each issued its collectives, and its place in a pipeline."""

import sys
import time
from typing import Any

import torch

from stepstats import clock, torch_private_state
from stepstats.frameworks.host import Host, Step
from stepstats.frameworks.own_lines import find_line, running_lines
from stepstats.frameworks.pytorch import events
from stepstats.frameworks.pytorch.causes.probe import Probe
from stepstats.frameworks.pytorch.events import Event
from stepstats.frameworks.pytorch.modules import Models
from stepstats.trace.cause_notes import IssuedNote, PipelineNote

_FIRST_READING = 32
_MOST_COLLECTIVES = 1000
_STEPS_TO_FIND_PIPELINE = 8


def _has_peers() -> bool:
    distributed = torch.distributed
    return bool(distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1)


class CollectiveProbe(Probe):
    """Reading a full Flight Recorder takes some 20 ms. So it is read whenever the run has doubled, and at its end.

    That goes by the step's number, so all ranks read it at about the same step, and see the same collectives.
    """

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._next_step, self._has_peers = _FIRST_READING, False

    def end_step(self, step: Step, *, has_failed: bool) -> None:
        self._has_peers = self._has_peers or _has_peers()  # The group is often gone by the time that we close.
        if step.number >= self._next_step:
            self._next_step = 1 << step.number.bit_length()
            self.close()

    def close(self) -> None:
        if self._has_peers and (issued := torch_private_state.gloo_collectives()[-_MOST_COLLECTIVES:]):
            to_our_clock = clock.now() - time.time_ns()
            groups: dict[str, IssuedNote] = {}
            for group, number, wall_time in issued:
                note = groups.setdefault(group, {"group": group, "times": []})
                note["times"].append((number, wall_time + to_our_clock))
            self._host.journal.note("issued", self._host.steps_begun() - 1, list(groups.values()))


class PipelineProbe(Probe):
    def __init__(self, host: Host, models: Models) -> None:
        super().__init__(host)
        self._models, self._is_noted = models, False

    def enter(self, event: Event, subject: Any, step: Step) -> None:
        if self._is_noted or event is not events.BACKWARD or step.number >= _STEPS_TO_FIND_PIPELINE:
            return
        if pipeline := torch_private_state.running_pipeline(sys._getframe()):
            self._is_noted = True
            for stage in pipeline.stages:
                # The rank's model is its stages, even if the whole model is still in its memory. Tracing keeps the
                # whole model's paths, but stages that were written by hand often have the same paths as each other.
                is_traced = isinstance(stage.submod, torch.fx.GraphModule)
                self._models.add(stage.submod, "" if is_traced else f"stage{stage.stage_index}")
            group, stack = pipeline.stages[0].group or torch.distributed.group.WORLD, running_lines()
            note: PipelineNote = {
                "schedule": pipeline.schedule,
                "microbatches": pipeline.microbatches,
                "stages": [stage.stage_index for stage in pipeline.stages],
                "ranks": torch.distributed.get_process_group_ranks(group),
                "schedule_stack": find_line({pipeline.schedule}) or stack,
                "split_stack": find_line({"SplitPoint"}) or find_line({"pipeline", "PipelineStage"}) or stack,
            }
            self._host.journal.note("pipeline", step.number, note)
