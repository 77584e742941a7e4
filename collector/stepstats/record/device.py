"""What the recorder needs from a device. It does not know how a device monitor gets its times.

`cuda/monitor.py` implements this for GPUs, and `record/gpu.py` is the only module that chooses an implementation.
"""

from ctypes import c_size_t
from typing import Any, Protocol

from stepstats.trace.kernel_maps import ObservedOps
from stepstats.trace.model import GpuSource
from stepstats.trace.table import Table

# A monitor's own state for one step. The recorder only keeps it from begin_step() to end_step().
DeviceStep = Any


class DeviceMonitor(Protocol):
    """Times steps on a device, traces the kernels of detailed steps, and writes the results to the journal.

    The caller holds the recorder's lock. Only close() may wait for the device to finish its work.
    """

    source: GpuSource  # What is timing the nodes now.
    has_given_up: bool  # Kernel tracing is off for good, because its records kept failing their checks.

    @property
    def is_tracing(self) -> bool:
        """Whether kernel tracing is on now."""

    @property
    def launches_seen(self) -> int:
        """How many launches kernel tracing has seen so far. The schedule estimates its cost from this."""

    def launch_counter(self) -> c_size_t | None:
        """Return a value that changes with each launch, or None if launches are not reported as they happen."""

    def start(self) -> None:
        """Start kernel tracing now, if the options ask for it between steps too."""

    def begin_step(self, number: int, *, traced: bool) -> DeviceStep:
        """Start timing a step, and trace its kernels if `traced` is true."""

    def end_step(self, step: DeviceStep) -> None:
        """Stop timing a step. Its results are written later, when the device has finished its work."""

    def node_boundary(self, at: int, *, in_node_afterwards: bool) -> None:
        """Note that this thread enters or leaves a node. A monitor that cannot trace kernels times nodes from this."""

    def learn_names(self, step: int, observed_ops: ObservedOps) -> None:
        """Match the ops of this step with its kernels, once their records have arrived."""

    def begin_capture(self) -> bool:
        """Trace launches while a graph is captured. Return whether they will be seen."""

    def end_capture(self, since: int) -> Table | None:
        """Return the launches of the capture from the time `since` on, or None if they are not all known."""

    def poll(self) -> None:
        """Write the results of all work that the device has finished."""

    def close(self) -> None:
        """Wait a limited time for the device, write the last results, and call release()."""

    def release(self) -> None:
        """Stop kernel tracing and remove all hooks, without waiting for anything."""

    def unhook(self) -> None:
        """Remove the hooks into frameworks. This is the only method that is safe in a forked child."""
