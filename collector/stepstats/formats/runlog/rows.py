"""The sections of a frame, and the layout of their rows."""

import enum
import struct
from collections.abc import Callable

import numpy as np

from stepstats.trace.model import MAX_RANK


class Section(enum.IntEnum):
    NAMES = 0  # JSON lines.
    NOTES = 1  # JSON lines.
    SAVED = 2  # SAVED_HEADER, then that many bytes of StepStats; repeated.
    STEPS = 3
    GPU_STEPS = 4
    SPANS = 5
    FLOPS = 6
    OUTPUTS = 7
    ALLOCATIONS = 8
    DEVICE_EVENTS = 9
    PHASES = 10
    REPLAYS = 11
    GPU_SAMPLES = 12  # These two are in a daemon's log.
    HOST_SAMPLES = 13
    MARKS = 14
    ACTIVITIES = 16  # 15 is no kind: see frames.py.


# Bits of the `flags` of STEPS and GPU_STEPS.
INCOMPLETE = 1
AWAITS_GPU = 2  # A GPU_STEPS row will follow, once the step's device events have all been written.
FAILED_CHECKS = 2  # In GPU_STEPS: the step's device events cannot be right, and readers leave them out.
BEGAN_BEHIND, ENDED_BEHIND = 4, 8
WITHDRAWN = 16  # It turned out to be no training step.
CAPTURED_GRAPH = 32
SAMPLED = 64  # One pass of inference, recorded for its detail. The ACTIVITIES rows count it with all the others.
OPS_INSIDE_NODES = 128  # The `self_ns` of the program's nodes has the time of the ops in them, which readers take out.

# Two values of a PHASES row's `phase` that stand for stepstats' own work, and are no phase of the program.
PREPARING = 8  # Getting ready to record the step. In a notebook, also the time since an earlier cell's last step.
TRACING_AFTER_STEP = 9

# No name's id reaches this, which bounds the memory of both the writer and the reader.
MAX_NAMES = 1 << 20

SAVED_HEADER = struct.Struct("<iI")  # Step, length.

# Each row is a list of name:format, in `struct` notation. The step, node and start of a span identify it.
_FIELDS = {
    Section.STEPS: "start:q end:q input_wait_ns:q host_peak_bytes:q device_peak_bytes:q "
    "number:i overhead_ns:I thread:I task:I error:I level:B flags:B",
    Section.GPU_STEPS: "gpu_ns:q step:i dropped:I source:B flags:B",
    Section.SPANS: "start:q end:q self_ns:q step:i node:I thread:I task:I",
    Section.FLOPS: "step:i node:I span_start:q flops:q",
    Section.OUTPUTS: "step:i node:I span_start:q bytes:q allocation_id:q allocator:I slot:I dtype:B rank:b "
    f"dims:{MAX_RANK}q",
    Section.ALLOCATIONS: "step:i node:I span_start:q time:q bytes:q in_use_bytes:q allocator:I is_block:B",
    # cuda/cupti_bridge.c writes this one.
    Section.DEVICE_EVENTS: "start:q end:q launch:q bytes:q graph_node:Q name:I stream:I thread:I task:I "
    "correlation:I grid:3I block:3H kind:B copy_kind:B device:H",
    Section.PHASES: "start:q end:q own_ns:q step:i phase:B",
    Section.REPLAYS: "start:q end:q step:i thread:I capture:I",
    Section.MARKS: "time:q step:i node:I thread:I",
    Section.ACTIVITIES: "start:q end:q samples:q tokens:q passes:I step:i name:I model:I stack:I role:B",
    Section.GPU_SAMPLES: "time:q used_bytes:q millijoules:q milliwatts:i throttle:q ecc_errors:i megahertz:h "
    "celsius:h utilization:h gpu:I",
    Section.HOST_SAMPLES: "time:q gpu_bytes:q resident_bytes:q workers_resident_bytes:q read_rate:q write_rate:q "
    "cpu_percent:i workers:i pid:I",
}
_LAYOUTS = {section: [field.split(":") for field in fields.split()] for section, fields in _FIELDS.items()}

PACKERS = {
    section: struct.Struct("<" + "".join(code for _, code in layout)).pack for section, layout in _LAYOUTS.items()
}


def step_packer(phases: int) -> Callable[..., bytes]:
    """For a STEPS section of one row and then a PHASES section of that many, each after its header."""
    step, phase = ("".join(code for _, code in _LAYOUTS[section]) for section in (Section.STEPS, Section.PHASES))
    return struct.Struct(f"<I{step}I{phase * phases}" if phases else f"<I{step}").pack


DTYPES = {
    section: np.dtype([(name, "<" + code[-1], (int(code[:-1]),) if code[:-1] else ()) for name, code in layout])
    for section, layout in _LAYOUTS.items()
}
