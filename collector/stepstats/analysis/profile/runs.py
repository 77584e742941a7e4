"""Every execution of a node, step by step."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from stepstats.analysis.profile.figures import memory_of_spans, output_sizes
from stepstats.analysis.profile.records import Records
from stepstats.trace.table import Array, Table


class Execution(NamedTuple):
    start_micros: int
    micros: int  # At least 1.


class Output(NamedTuple):
    bytes: int
    address: int  # 0 if unknown.


class Allocation(NamedTuple):
    micros: int
    bytes: int  # Negative for a free.
    allocator: str


class ExecutionMemory(NamedTuple):
    """The fields are those of ExecMemory in protos/profile.proto."""

    memory_micros: int
    host_temp_bytes: int
    host_persistent_bytes: int
    accelerator_temp_bytes: int
    accelerator_persistent_bytes: int
    requested_bytes: int
    peak_bytes: int
    residual_bytes: int
    output_bytes: int
    bytes_in_use: dict[str, int]  # Each allocator's figure includes what other nodes held.
    outputs: dict[int, Output]  # By slot.


@dataclass
class Runs:
    """One node in one step. A time of 0 means that no record had one."""

    rank: int
    step: int
    all_start_micros: int = 0
    latest_end_micros: int = 0
    latest_schedule_end_micros: int = 0  # When the host was done with it.
    cpu_execs: dict[str, list[Execution]] = field(default_factory=dict)  # By device.
    accelerator_execs: dict[str, list[Execution]] = field(default_factory=dict)
    memory_execs: dict[str, list[ExecutionMemory]] = field(default_factory=dict)  # One for each of `cpu_execs`.
    devices: set[str] = field(default_factory=set)
    allocations: list[Allocation] = field(default_factory=list)

    @property
    def run_count(self) -> int:
        return sum(map(len, self.cpu_execs.values()))

    def _extend(self, execution: Execution) -> None:
        self.all_start_micros = min(self.all_start_micros or execution.start_micros, execution.start_micros)
        self.latest_end_micros = max(self.latest_end_micros, sum(execution))


_SIZES = ExecutionMemory._fields[1:-2]


def runs_of(records: Records, is_span_wanted: Array, is_listed_wanted: Array) -> Iterator[tuple[int, Runs]]:
    """Each node's number with its runs, in order of step, from the spans and the listed records that are wanted."""
    trace, devices = records.trace, list(records.devices)
    found: dict[tuple[int, int], Runs] = {}

    def runs_at(node: int, step: int, device: int) -> Runs:
        if (step, node) not in found:
            found[step, node] = Runs(trace.process.rank, step)
        found[step, node].devices.add(devices[device])
        return found[step, node]

    rows = np.flatnonzero(is_span_wanted)
    spans = trace.spans.take(rows)
    spans.columns |= {name: memory_of_spans(records, name)[rows] for name in _SIZES}
    spans.columns |= {"row": rows, "device": records.device_of[spans["node"]], "node": records.number_of[spans["node"]]}
    in_use, outputs, allocations = _details(records, is_span_wanted)
    columns = "row", "node", "step", "device", "start", "self_micros", *_SIZES
    for row, node, step, device, start, micros, *sizes in spans.rows(*columns):
        runs = runs_at(node, step, device)
        if start > 0:
            runs._extend(execution := Execution(start // 1000, max(micros, 1)))
            runs.latest_schedule_end_micros = max(runs.latest_schedule_end_micros, sum(execution))
            runs.cpu_execs.setdefault(devices[device], []).append(execution)
            memory = ExecutionMemory._make((start // 1000 + micros, *sizes, in_use[row], outputs[row]))
            runs.memory_execs.setdefault(devices[device], []).append(memory)
            runs.allocations += allocations.get(row, ())

    listed = records.listed.take(is_listed_wanted)
    for node, step, device, start, micros, is_timed in listed.rows(
        "node", "step", "device", "start", "micros", "timed"
    ):
        runs = runs_at(node, step, device)
        if start > 0:
            runs._extend(execution := Execution(start, max(micros, 1)))
            if is_timed:
                runs.accelerator_execs.setdefault(devices[device], []).append(execution)
    return ((node, found[step, node]) for step, node in sorted(found))


def _details(
    records: Records, is_wanted: Array
) -> tuple[dict[int, dict[str, int]], dict[int, dict[int, Output]], dict[int, list[Allocation]]]:
    """Return the bytes in use, the outputs and the allocations of each span."""
    trace, strings = records.trace, records.trace.names.strings

    def wanted(table: Table) -> Table:
        return table.take(np.append(is_wanted, False)[table["span"]])

    in_use: defaultdict[int, dict[str, int]] = defaultdict(dict)
    for span, allocator, size in wanted(trace.memory).rows("span", "allocator", "in_use_bytes"):
        in_use[span][strings[allocator]] = max(size, in_use[span].get(strings[allocator], 0))

    table = wanted(trace.outputs)
    table["size"] = output_sizes(table)
    table["address"] = table.columns.get("address", np.zeros(len(table), np.int64)).view(np.uint64)
    outputs: defaultdict[int, dict[int, Output]] = defaultdict(dict)
    for span, slot, size, address in table.rows("span", "slot", "size", "address"):
        if size or address:  # An empty tensor has no memory.
            outputs[span][slot] = Output(size, address)

    allocations: defaultdict[int, list[Allocation]] = defaultdict(list)
    for span, time, size, allocator in wanted(trace.allocations).rows("span", "time", "bytes", "allocator"):
        allocations[span].append(Allocation(time // 1000, size, strings[allocator]))
    return in_use, outputs, allocations
