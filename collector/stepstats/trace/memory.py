"""Each span's use of memory, from its allocations and frees."""

import numpy as np

from stepstats.trace.table import Array, Groups, Table


def memory_by_span(allocations: Table, span_ends: Array) -> Table:
    """MEMORY rows. As in TensorFlow, a span's figures count only what it allocated, up to its own end."""
    owned = allocations.take(allocations["span"] >= 0)
    during = owned.take(owned["time"] <= span_ends[owned["span"]])
    groups = Groups(during["span"], during["allocator"])
    return Table(
        {
            "span": groups.first(during["span"]),
            "allocator": groups.first(during["allocator"]),
            "total_bytes": groups.sum(np.maximum(during["bytes"], 0)),
            "peak_bytes": np.maximum(groups.max(groups.running_sum(during["bytes"])), 0),
            "live_bytes": np.maximum(groups.sum(during["bytes"]), 0),
            "in_use_bytes": groups.last(during["in_use_bytes"]),
        }
    )


def temporary_bytes(memory: Table, span_count: int) -> Array:
    """Return the bytes that each span held at its peak and gave back before it ended."""
    result = np.zeros(span_count, np.int64)
    np.add.at(result, memory["span"], memory["peak_bytes"] - memory["live_bytes"])
    return result


def persistent_bytes(allocations: Table, span_steps: Array) -> Array:
    """What each span allocated that outlived its step. Pass only blocks whose frees can be seen."""
    owned = allocations.take(allocations["span"] >= 0)
    in_step = owned.take((owned["step"] == span_steps[owned["span"]]) & (owned["step"] >= 0))
    result = np.zeros(len(span_steps), np.int64)
    np.add.at(result, in_step["span"], in_step["bytes"])
    return np.maximum(result, 0)
