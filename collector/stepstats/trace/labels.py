"""What exports and predictions call things."""

import re

import numpy as np

from stepstats.trace.model import COPY_KINDS, DeviceKind, Phase, Trace
from stepstats.trace.table import Array, Groups

PHASE_LABELS = [phase.name.lower() if phase else "" for phase in Phase]

# This matches the names of the program's own nodes that communicate.
COMMUNICATING_NODE = re.compile(r"all_?reduce|all_?gather|reduce_?scatter|barrier|broadcast|sync|comm|collective", re.I)
_COMMUNICATION_LIBRARY = re.compile(
    r"(?<![a-z])[nr]ccl|mscclpp|(nv|roc)shmem"
    r"|deep_?ep|dpsk(::|\d)ep|(inter|intra)node(_ll)?(::|\d)|pplx"  # These send tokens to experts.
    r"|cross_device_reduce|quick_?reduce|userbuffers|multimem",  # vLLM, Transformer Engine and symmetric memory.
    re.IGNORECASE,
)
_COLLECTIVE = re.compile(
    r"(?<!sm)all[-_]?(reduce|gather|(to|2)[-_]?all)|reduce[-_]?scatter|^collective-(permute|broadcast)", re.IGNORECASE
)
# These can have a collective in their names, but compute beside it, or stay within one GPU.
_STAYS_LOCAL = re.compile(r"gemm|matmul|^triton_\w+?_fused|copy_(in|out)|(warp|block)_?all", re.IGNORECASE)


def device_event_labels(trace: Trace) -> tuple[list[str], Array]:
    """Each distinct label, and an index into those for each of `device_events`."""
    events = trace.device_events
    groups = Groups(events["name"], events["kind"], events["copy_kind"])
    labels = [
        _label(trace.names.strings[name], kind, copy_kind)
        for name, kind, copy_kind in events.take(groups.first(np.arange(len(events)))).rows("name", "kind", "copy_kind")
    ]
    return labels, groups.spread(np.arange(len(labels)))


def is_collective(trace: Trace) -> Array:
    """Return, for each row of `device_events`, whether it is a collective."""
    if not len(trace.device_events):
        return np.zeros(0, bool)
    names, index = np.unique(trace.device_events["name"], return_inverse=True)
    result: Array = np.array([_communicates(trace.names.strings[n]) for n in names], bool)[index]
    return result


def _communicates(kernel: str) -> bool:
    return bool(
        _COMMUNICATION_LIBRARY.search(kernel) or (_COLLECTIVE.search(kernel) and not _STAYS_LOCAL.search(kernel))
    )


def demangled(name: str) -> str:
    if not name.startswith("_Z"):
        return name
    import pycxxfilt

    try:
        return str(pycxxfilt.demangle(name) or name)
    except ValueError:
        return name


def _label(name: str, kind: int, copy_kind: int) -> str:
    if kind == DeviceKind.INTERVAL:
        return "(between CUDA events)"
    if name or kind == DeviceKind.KERNEL:
        return demangled(name) or "(unnamed kernel)"
    direction = COPY_KINDS[copy_kind] if copy_kind < len(COPY_KINDS) else ""
    return "Memset" if kind == DeviceKind.MEMSET else f"Memcpy {direction}".strip()
