"""Device names, in TensorFlow's spelling unless a function says otherwise."""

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


class DeviceSpec(NamedTuple):
    """The parts of a device's name. Each is empty if the name leaves it out."""

    job: str
    replica: str
    task: str
    type: str  # "cpu" and "gpu" are given in upper case.
    number: str  # Digits, or "*" for any.
    prefix: str  # The job, the replica and the task, as they were written.
    rest: str  # What a profile adds for one of the device's rows, such as "/stream:all".


_NAME = re.compile(
    r"(?P<prefix>(?:/?job:(?P<job>[^/]*))?(?:/?replica:(?P<replica>[^/]*))?(?:/?task:(?P<task>[^/]*))?)"
    r"(?:/?(?:device:)?(?!(?:job|replica|task):)(?P<type>[a-z]\w*)(?::(?P<number>[0-9]{1,9}|\*))?(?P<rest>[/ ].*)?)?",
    re.IGNORECASE,
)
_MAX_NUMBER_DIGITS = 4
_STREAM = re.compile(r"/stream[:#](\d{0,9})")


@functools.lru_cache(maxsize=4096)
def split_device_name(name: str) -> DeviceSpec | None:
    """Takes `/job:a/replica:0/task:0/device:GPU:0`, any part of that, the old `/gpu:0`, and PyTorch's `cuda:0`."""
    if (match := _NAME.fullmatch(name)) is None:
        return None
    spec = DeviceSpec(**match.groupdict(""))
    return spec._replace(type=spec.type.upper()) if spec.type.upper() in ("CPU", "GPU") else spec


@functools.lru_cache(maxsize=4096)
def parse_device(name: str) -> DeviceName:
    """What the row of this name holds. A name of no known form is an executor's own."""
    spec = split_device_name(name)
    if spec is None or not spec.number.isdecimal() or len(spec.number) > _MAX_NUMBER_DIGITS:
        return DeviceName(Row.OTHER if name.startswith("/host:") else Row.NODES)
    task, rest = spec.prefix, spec.rest.lower()
    gpu = int(spec.number) if spec.type == "GPU" else -1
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


def device_type(name: str) -> str:
    """Gives "GPU" for "GPU", "/gpu:0" or "/job:a/device:GPU:1", and "" if the name has no type of device."""
    spec = split_device_name(name)
    return spec.type if spec else ""


def task_name(rank: int) -> str:
    return f"/job:localhost/replica:0/task:{rank}"


def device_name(task: str, gpu: int) -> str:
    """The name of a GPU, or of the CPU for -1."""
    return f"{task}/device:GPU:{gpu}" if gpu >= 0 else f"{task}/device:CPU:0"


def torch_allocator(device: Any) -> str:
    """tfprof keeps the allocation records only of names with "GPU" in them."""
    return f"GPU_{device.index}_torch" if device.type == "cuda" else f"{device.type}_torch"
