"""TensorFlow's device names."""

import enum
import functools
import re
from typing import Any, NamedTuple


class Row(enum.Enum):
    """What a DeviceStepStats holds, going by its name."""

    NODES = enum.auto()  # Executions as the host saw them, with their memory.
    ALL_STREAMS = enum.auto()  # A copy of every kernel of a GPU.
    STREAM = enum.auto()
    COPIES = enum.auto()  # A copy of every transfer of a GPU.
    OTHER = enum.auto()  # Host threads and waits, which repeat what the other rows say.


class DeviceName(NamedTuple):
    row: Row
    task: str = ""  # "/job:a/replica:0/task:0". Hardware rows of a local GPU leave it out.
    gpu: int = -1
    stream: int = -1


_DEVICE = re.compile(
    r"(?P<task>(?:/(?:job|replica|task):[^/]*)*)/?(?:device:)?(?P<type>\w+):(?P<index>\d{1,4})(?P<rest>[/ ].*)?",
    re.IGNORECASE,
)
_STREAM = re.compile(r"/stream[:#](\d{0,9})")


@functools.lru_cache(maxsize=4096)
def parse_device(name: str) -> DeviceName:
    """Accepts both `/device:GPU:0` and the old `/gpu:0`. A name of no known form is an executor's own."""
    match = _DEVICE.fullmatch(name)
    if match is None:
        return DeviceName(Row.OTHER if name.startswith("/host:") else Row.NODES)
    task, rest = match["task"], (match["rest"] or "").lower()
    gpu = int(match["index"]) if match["type"].lower() == "gpu" else -1
    if not rest:
        return DeviceName(Row.NODES, task, gpu)
    if gpu < 0:
        return DeviceName(Row.OTHER, task)
    if rest == "/stream:all":
        return DeviceName(Row.ALL_STREAMS, task, gpu)
    if rest == "/memcpy":
        return DeviceName(Row.COPIES, task, gpu)
    if stream := _STREAM.search(rest):
        return DeviceName(Row.STREAM, task, gpu, int(stream[1] or -1))
    return DeviceName(Row.OTHER, task, gpu)


def task_name(rank: int) -> str:
    return f"/job:localhost/replica:0/task:{rank}"


def device_name(task: str, gpu: int) -> str:
    """The name of a GPU, or of the CPU for -1."""
    return f"{task}/device:GPU:{gpu}" if gpu >= 0 else f"{task}/device:CPU:0"


def torch_allocator(device: Any) -> str:
    """tfprof keeps the allocation records only of names with "GPU" in them."""
    return f"GPU_{device.index}_torch" if device.type == "cuda" else f"{device.type}_torch"
