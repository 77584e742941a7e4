"""The daemon's samples that concern one process, on that process's clock."""

from collections.abc import Callable

import numpy as np

from stepstats.trace.model import Samples, Trace
from stepstats.trace.table import Array, Table


def gpu_samples(trace: Trace) -> dict[str, Table]:
    """Return the samples of each GPU that the process used, by UUID. If it named none, all its machine's GPUs count."""
    uuids = trace.bodies("gpu") or [
        samples.strings[gpu] for samples in trace.samples for gpu in np.unique(samples.gpus["gpu"]).tolist()
    ]

    def rows_of(uuid: str) -> Callable[[Samples], Table]:
        return lambda samples: samples.gpus.take(
            samples.gpus["gpu"] == (samples.strings.index(uuid) if uuid in samples.strings else -1)
        )

    return {uuid: table for uuid in dict.fromkeys(uuids) if (table := _joined(trace, rows_of(uuid))) is not None}


def host_samples(trace: Trace) -> Table | None:
    return _joined(trace, lambda samples: samples.hosts.take(samples.hosts["pid"] == trace.process.pid))


def _joined(trace: Trace, select: Callable[[Samples], Table]) -> Table | None:
    joined = None
    for samples in trace.samples:
        if samples.process.machine == trace.process.machine and len(own := select(samples)):
            times: Array = own["time"] + (trace.process.clock_offset - samples.process.clock_offset)
            own["time"] = times
            joined = own if joined is None else joined.followed_by(own)
    return None if joined is None else joined.take(np.argsort(joined["time"], kind="stable"))
