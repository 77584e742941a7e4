"""The verdict, and advice with its evidence. docs/analysis.md states each rule."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from stepstats import text
from stepstats.analysis.steps.lateness import LateRank
from stepstats.analysis.totals.gpus import GpuSummary
from stepstats.analysis.totals.run import ProcessTotals, Totals
from stepstats.analysis.totals.split import BUSY_PARTS, gpu_split, host_split

_BOUND_SHARE = 0.2
_WORTH_SHARE = 0.02
_NOTICEABLE_GAP_NS = 1_000_000  # Any loop spends a little between steps, and so do we.
_MANY_UPDATES = 20
_LAUNCH_NS = 20_000  # At most, with its Python.
# What is taken to go, of the time of the kernels in question.
_SAVED_BY_16_BITS = {"float32": 2 / 3, "tf32": 1 / 3}
_SAVED_BY_FUSING = 1 / 2


@dataclass
class Advice:
    kind: str
    title: str
    saving_ns: int | None  # In a mean step: an estimate, for this item alone.
    evidence: str
    remedy: str


class Findings:
    def __init__(
        self, totals: Totals, processes: list[ProcessTotals], gpus: list[GpuSummary], late_rank: LateRank | None
    ) -> None:
        self._totals, self._processes, self._gpus, self._late = totals, processes, gpus, late_rank
        self._has_gpu = bool(totals.sums.gpu.steps) or any(each.note("gpu_name") for each in processes)
        host, timeline = totals.turns, totals.sums.timeline
        self._evidence = timeline.means("evidence")
        self._host = host_split(host) if host.steps else {}
        self._gpu = gpu_split(timeline, host)
        # Watching ops leaves the GPU idle for longer, so plain steps say more, if there are any.
        self._is_slowed = bool(self._evidence.get("inflated"))
        is_on_gpu = bool(self._gpu) and not (self._is_slowed and not host["step"]["inflated"] and self._host)
        self.split = (self._gpu if is_on_gpu else self._host) or None
        self.split_of = None if self.split is None else "gpu" if is_on_gpu else "host"
        self._step_ns = sum((self.split or {}).values()) or 1

    def verdict(self) -> tuple[str, str]:
        """What bounds the step, in a word and in a sentence."""
        if self.split is None:
            return "unknown", "no step has finished"
        split = self.split
        between = split["between_steps"]
        launching = 0 if self._is_slowed else split.get("idle_launch", 0) + split.get("idle_sync", 0)
        waste = {
            "input": self._input_ns(),
            "host": launching + between,
            "communication": max(split.get("exposed_communication", 0), self._late.delay_ns if self._late else 0),
            "copy": split.get("copies", 0),
        }
        # The GPU waits for the host while that compiles, so this takes the place of the vaguer cause.
        if (compiling := self._recompiling_ns()) >= max(waste["host"] / 2, _BOUND_SHARE * self._step_ns):
            waste |= {"host": 0, "compile": compiling}
        bound = max(waste, key=waste.__getitem__)
        if waste[bound] >= _BOUND_SHARE * self._step_ns:
            share = self._share(waste[bound])
            reasons = {
                "input": f"{share} of a step is spent waiting for its batch",
                "host": f"{self._share(between)} of the loop's time is spent between steps"
                if between > launching
                else f"the GPU waits for the host for {share} of a step",
                "communication": f"{share} of a step is spent "
                + (
                    f"waiting for other ranks, and rank {self._late.rank} is late"
                    if self._late
                    else "in collectives alone"
                ),
                "copy": f"{share} of a step is spent in copies alone",
                "compile": f"{share} of a step is spent compiling again",
            }
            return bound, f"{bound}-bound: {reasons[bound]}"
        return self._verdict_without_waste(split)

    def _verdict_without_waste(self, split: dict[str, int]) -> tuple[str, str]:
        if self.split_of == "gpu":
            computing = f"the GPU computes for {self._share(split['compute'])} of a step"
            if split["compute"] >= self._step_ns / 2:
                return "compute", f"compute-bound: {computing}"
            cause = "level ops slows the host" if self._is_slowed else "the records do not show why it is idle"
            return "unknown", f"{computing}; {cause}"
        part = max(split, key=split.__getitem__)
        said = f"a step takes {text.duration(self._step_ns)}"
        said += f", {self._share(split[part])} of it in {part}" * (part != "other")
        return ("unknown", said) if self._has_gpu or part == "other" else ("compute", f"compute-bound: {said}")

    def advice(self) -> list[Advice]:
        """Most to gain first."""
        if self.split is None:
            return []
        found = [*self._waiting(), *self._launching(), *self._computing(), *self._interruptions()]
        worthwhile = (
            each for each in found if each.saving_ns is None or each.saving_ns >= _WORTH_SHARE * self._step_ns
        )
        return sorted(worthwhile, key=lambda each: -(each.saving_ns or 0))

    def _share(self, nanoseconds: float) -> str:
        return f"{min(nanoseconds / self._step_ns, 1):.0%}"

    def _input_ns(self) -> int:
        """A few traced steps can miss a loader's stalls, so the wait of all counts, as far as the GPU was idle."""
        waited = self._host.get("input", 0)
        if not self._gpu:
            return waited
        busy = sum(time for part, time in self._gpu.items() if part in BUSY_PARTS)
        is_sampled = self._totals.sums.host.steps > self._totals.sums.timeline.steps
        return max(self._gpu["idle_input"], min(waited, sum(self._host.values()) - busy) if is_sampled else 0)

    def _waiting(self) -> Iterator[Advice]:
        evidence = f"a step waits {text.duration(self._host.get('input', 0))} for its batch"
        yield Advice("input", "Input-bound", self._input_ns(), evidence, self._input_remedy())
        if self.split and (between := self.split["between_steps"]) >= _NOTICEABLE_GAP_NS:
            evidence = f"the loop spends {text.duration(between)} between the end of a step and the start of the next"
            remedy = "Look at what runs there, such as making a batch by hand, logging, evaluating or saving."
            yield Advice("between_steps", "Time between steps", between, evidence, remedy)
        late_ns = self._late.delay_ns if self._late else 0
        if self._late:
            evidence = f"the others wait {text.duration(late_ns)} a step for it"
            waits = {each.process.rank: each.means.means("step").get("input", 0) for each in self._processes}
            own, usual = waits.pop(self._late.rank), statistics.median(waits.values())
            if own - usual >= late_ns / 2:
                evidence += f"; it waits {text.duration(own)} for its batch, and they {text.duration(usual)}"
                remedy = "Find out why its data loads more slowly than theirs."
            else:
                remedy = "Compare its share of the work, and its GPU's clock, with the others'."
            yield Advice("late_rank", f"Rank {self._late.rank} is late", late_ns, evidence, remedy)
        if exposed := self._gpu.get("exposed_communication"):
            evidence = f"collectives run for {text.duration(exposed)} a step with no computation beside them"
            remedy = "Overlap them with backward, skip them while accumulating (no_sync), or send 16-bit gradients."
            yield Advice("collectives", "Exposed collectives", max(exposed - late_ns, 0), evidence, remedy)

    def _input_remedy(self) -> str:
        loaders = [options for each in self._processes if (options := each.note("loader"))]
        useful = ["persistent_workers", "pin_memory"] if self._has_gpu else ["persistent_workers"]
        unused = [option for option in useful if not any(loader[option] for loader in loaders)]
        options = f", with {' and '.join(unused)}" if unused else ""
        return f"Give the loader more workers{options}, or prepare the data ahead."

    def _launch_remedy(self) -> str:
        if self._evidence["replayed"]:
            return "Move more of the step into the part that is replayed, or use a larger batch or less Python."
        if self._evidence["compiled"]:
            return 'Compile with mode="reduce-overhead", or use a larger batch or less Python in the step.'
        return 'Use CUDA graphs or torch.compile(mode="reduce-overhead"), a larger batch, or less Python in the step.'

    def _launching(self) -> Iterator[Advice]:
        if not self._gpu:
            return
        figures = self._evidence
        if figures["launches"] and not self._is_slowed:
            each = text.duration(figures["launched time"] / figures["launches"])
            idle = text.duration(self._gpu["idle_launch"])
            evidence = f"the GPU waits {idle} a step for the host, which launches {figures['launches']:,.0f} kernels"
            evidence += f" of {each} on average"
            yield Advice("launch", "Launch-bound", self._gpu["idle_launch"], evidence, self._launch_remedy())
        if not self._is_slowed and (places := self._totals.sums.timeline.means("syncs")):
            place = max(places, key=places.__getitem__)
            blocked = text.duration(sum(places.values()))
            evidence = (
                f"the host waits for the GPU for {blocked} a step, in {round(figures['syncs'], 1):,g} of its calls"
            )
            remedy = "Keep values on the GPU: .item(), .cpu(), print() and a tensor in an `if` each drain its queue."
            saving = self._gpu["idle_sync"]
            yield Advice(
                "sync", "Hidden synchronisation", saving, evidence + f", longest in {place}" * bool(place), remedy
            )
        evidence = (
            f"{text.size(figures['pageable bytes'])} a step goes to or from pageable memory with no kernel running"
        )
        remedy = "Use pin_memory=True, and .to(device, non_blocking=True)."
        yield Advice("pageable", "Pageable copies", round(figures["pageable"]), evidence, remedy)

    def _computing(self) -> Iterator[Advice]:
        figures, sums = self._evidence, self._totals.sums
        if times := {name: time for name in _SAVED_BY_16_BITS if (time := figures.get(name))}:
            evidence = "matrix kernels take " + " and ".join(
                f"{text.duration(time)} in {name}" for name, time in times.items()
            )
            remedy = "Run the model under torch.autocast with bfloat16 or float16"
            if figures["16-bit"]:
                remedy = "Run these in 16 bits too, like the rest of the model"
            remedy += ', or set torch.set_float32_matmul_precision("high").' if "tf32" not in times else "."
            saving = round(sum(time * _SAVED_BY_16_BITS[name] for name, time in times.items()))
            yield Advice("float32", "Matmuls in float32", min(saving, self._gpu["compute"]), evidence, remedy)

        ops = sums.ops.means("optimizer ops")
        is_fused = figures.get("fused kernels") or any("fused" in op or "triton" in op for op in ops)
        count, unit = (figures["optimizer kernels"], "kernels") if self._gpu else (sum(ops.values()), "ops")
        # Plain SGD is one op for each parameter, so fusing saves no pass over memory.
        has_passes = any("sqrt" in op for op in ops) or (bool(self._gpu) and count > 5 * _MANY_UPDATES)
        if count > _MANY_UPDATES and has_passes and not is_fused:
            time = self._host.get("optimizer", 0)
            if self._gpu:  # The host's share matters only as far as the GPU waits for it.
                time = figures["optimizer time"] + min(time, self._gpu["idle_launch"], count * _LAUNCH_NS)
            evidence = f"the optimizer takes {text.duration(time)} a step, in {count:,.0f} {unit}"
            yield Advice(
                "optimizer", "Unfused optimizer", round(time * _SAVED_BY_FUSING), evidence, "Give it fused=True."
            )

    def _recompiling_ns(self) -> int:
        """Once for each process is usual, at its first evaluation."""
        run = self._totals.whole_run
        is_repeated = run["recompiles"]["steps"] > len(self._processes)
        return round(run["recompiles"]["time"] / max(run["counts"]["steps"], 1)) if is_repeated else 0

    def _interruptions(self) -> Iterator[Advice]:
        if saving := self._recompiling_ns():
            steps, time = (self._totals.whole_run["recompiles"][figure] for figure in ("steps", "time"))
            evidence = f"{steps:,.0f} steps after warm-up compiled, for {text.duration(time)} in all"
            remedy = "Pad to a few fixed shapes. TORCH_LOGS=recompiles or JAX_LOG_COMPILES=1 says why."
            yield Advice("recompiles", "Recompiling", saving, evidence, remedy)
        if throttled := [gpu for gpu in self._gpus if gpu.throttled_steps]:
            worst = max(throttled, key=lambda gpu: (gpu.throttling_ns or 0, len(gpu.throttled_steps)))
            evidence = f"GPU {worst.uuid} was throttled in {len(worst.throttled_steps):,} steps"
            yield Advice(
                "throttling", "Throttling", worst.throttling_ns, evidence, "Check its cooling and its power supply."
            )
        if pauses := self._totals.sums.host.means("phases").get("garbage_collection"):
            evidence = f"Python's garbage collector takes {text.duration(pauses)} a step"
            remedy = "Call gc.freeze() after set-up, or collect by hand at the same step on every rank."
            saving = min(round(pauses), self._gpu["idle_launch"]) if self._gpu else round(pauses)
            yield Advice("garbage_collection", "Garbage collection", saving, evidence, remedy)
