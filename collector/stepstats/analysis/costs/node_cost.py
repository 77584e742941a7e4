"""What a cost model says about one node."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from stepstats.analysis.totals.distributions import Timing


class TimeSource(enum.StrEnum):
    """Says how a time was measured. The members are in order of accuracy, best first."""

    HARDWARE = "stream:all"  # The GPU's own times of the node's kernels.
    CUDA_EVENTS = "cuda_events"  # Includes the gaps between kernels.
    PARTIAL_HARDWARE = "stream:all, incomplete"  # The steps lost records, so this is a lower bound.
    HOST = "host"  # The time between entering and leaving the node, on the CPU.
    INFLATED_HOST = "host, inflated"  # The time comes from `ops` steps, which recording slows down.


class AllocatorUse(NamedTuple):
    """A node's use of one allocator. Each figure is the largest over the node's executions."""

    total_bytes: int
    peak_bytes: int
    live_bytes: int
    in_use_bytes: int


class OutputCost(NamedTuple):
    """One output of a node, in the execution in which that output was largest."""

    bytes: int
    dtype: int  # TensorFlow's DataType.
    shape: tuple[int, ...] | None
    persistent: bool
    allocation_id: int  # The latest one; 0 or less if unknown.
    alias_of_input: int | None = None  # The data input whose memory it reuses.


@dataclass(frozen=True)
class NodeCost:
    """The time and memory of one node in a `CostModel`. They do not include the nodes that are nested in it."""

    name: str
    device: str
    op: str
    inputs: tuple[str, ...]
    count: int  # How many times it ran.
    # A sample is the node's total in one step, or one execution if it ran outside any step.
    times: Mapping[TimeSource, Timing]
    # As TensorFlow defines it: the slowest step on a GPU, but the slowest single execution on the host.
    compute_cost_micros: int
    may_lack_gpu_time: bool  # The job used a GPU, but this node never ran while kernels were being traced.
    transfer_ns: int  # All its copies and memsets, which `times` leaves out.
    flops: int | None  # The most in one execution, if declared.
    temporary_bytes: int
    persistent_bytes: int
    memory: Mapping[str, AllocatorUse]
    outputs: Mapping[int, OutputCost]  # The key is the output's index.

    @property
    def source(self) -> TimeSource:
        """The most accurate source that has measured this node."""
        return next(iter(self.times))

    @property
    def time(self) -> Timing:
        """The node's time according to `source`: from the GPU if that was recorded, and otherwise from the host."""
        return self.times[self.source]


def parse_input(reference: str) -> tuple[str, int]:
    """Return the producer and its port in "node", "node:port" or "^node". A control edge has port -1."""
    if reference.startswith("^"):
        return reference[1:], -1
    name, colon, port = reference.rpartition(":")
    is_port = colon and port.isascii() and port.isdigit() and len(port) <= 5
    return (name, int(port)) if is_port else (reference, 0)
