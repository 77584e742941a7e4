"""Notes when PyTorch's caching allocator has to retry, and what holds the memory when a step fails."""

import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from stepstats import clock, torch_private, torch_private_gpu
from stepstats.cuda.torch_gpu import DevicesInUse
from stepstats.frameworks.host import Host, Step
from stepstats.frameworks.own_lines import running_lines
from stepstats.frameworks.pytorch import events
from stepstats.frameworks.pytorch.causes.probe import Probe
from stepstats.frameworks.pytorch.events import Event
from stepstats.frameworks.pytorch.modules import Models
from stepstats.trace.cause_notes import AllocatorNote, Frames, HoldingsNote
from stepstats.trace.model import WARM_UP_STEPS

_NOTE_PERIOD_NS = 10_000_000_000


class GpuStatistics:
    def __init__(self) -> None:
        self._devices: DevicesInUse | None = None

    def read(self) -> dict[str, Any]:
        """Of the allocator of the job's main GPU. Empty without one, and for a pluggable allocator, which has none."""
        if not torch.cuda.is_initialized():
            return {}
        try:
            self._devices = self._devices or DevicesInUse(torch_private_gpu.Accelerator("cuda"))
            self._devices.refresh()
            statistics: dict[str, Any] = torch.cuda.memory_stats_as_nested_dict(self._devices.main)
        except RuntimeError:
            return {}
        return statistics


class AllocatorProbe(Probe):
    def __init__(self, host: Host, models: Models, gpu: GpuStatistics) -> None:
        super().__init__(host)
        self._models, self._gpu = models, gpu
        self._optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._baseline: tuple[int, int] | None = None  # A step at the end of warm-up, and the retries until then.
        self._retries = self._retries_at_entry = self._note_at = 0
        self._latest: AllocatorNote | None = None
        self._stack: Frames = []

    def enter(self, event: Event, subject: Any, step: Step) -> None:
        if event is events.OPTIMIZER and subject[0] is not None:
            self._optimizers[id(subject[0])] = subject[0]
        if self._latest and not self._stack:
            self._retries_at_entry = self._gpu.read().get("num_alloc_retries", 0)

    def leave(self, event: Event, step: Step) -> None:
        if self._latest and not self._stack and self._gpu.read().get("num_alloc_retries", 0) > self._retries_at_entry:
            self._stack = running_lines()

    def end_step(self, step: Step, *, has_failed: bool) -> None:
        statistics = self._gpu.read()
        if has_failed:
            self._host.journal.note("holdings", step.number, self._holdings(statistics))
        if not statistics or step.number < WARM_UP_STEPS - 1:  # cuDNN's search for algorithms retries too.
            return
        retries = statistics["num_alloc_retries"] - statistics["num_ooms"]
        first_step, earlier_retries = self._baseline = self._baseline or (step.number, retries)
        if retries - earlier_retries > self._retries:
            self._retries = retries - earlier_retries
            self._latest = {
                "retries": self._retries,
                "steps": step.number - first_step,
                "peak_bytes": statistics["allocated_bytes"]["all"]["peak"],
                "reserved_bytes": statistics["reserved_bytes"]["all"]["peak"],
                "split_bytes": statistics["inactive_split_bytes"]["all"]["peak"],
                "stack": self._stack,
            }
            if clock.now() >= self._note_at:
                self._note_at = clock.now() + _NOTE_PERIOD_NS
                self.close()

    def close(self) -> None:
        if self._latest:
            self._host.journal.note("allocator", self._host.steps_begun() - 1, self._latest)

    def _holdings(self, statistics: dict[str, Any]) -> HoldingsNote:
        is_on_gpu = bool(statistics and statistics["allocated_bytes"]["all"]["current"])
        by_kind: Counter[str] = Counter()
        storages: set[int] = set()
        for kind, whole in self._tensors():
            tensor = torch_private.Tensors.local_part(whole)
            is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
            if not is_plain or tensor.is_cuda != is_on_gpu or tensor.is_meta:
                continue
            if (storage := tensor.untyped_storage()).data_ptr() not in storages:
                storages.add(storage.data_ptr())
                by_kind[kind] += storage.nbytes()
        if not is_on_gpu:
            return {"by_kind": dict(by_kind), "in_use_bytes": None, "reserved_bytes": None}
        in_use, reserved = (statistics[name]["all"]["current"] for name in ("allocated_bytes", "reserved_bytes"))
        return {"by_kind": dict(by_kind), "in_use_bytes": in_use, "reserved_bytes": reserved}

    def _tensors(self) -> Iterator[tuple[str, Any]]:
        optimizers = list(self._optimizers.values())
        weights = [each for model, _ in self._models.alive() for each in (*model.parameters(), *model.buffers())]
        weights += (each for optimizer in optimizers for group in optimizer.param_groups for each in group["params"])
        for weight in weights:
            yield "parameters", weight
            if weight.is_leaf:
                yield "gradients", weight.grad
        for optimizer in optimizers:
            for state in list(optimizer.state.values()):
                yield from (("optimizer state", each) for each in (state.values() if isinstance(state, dict) else ()))
