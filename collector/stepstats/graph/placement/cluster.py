"""The devices to choose among, and their links."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from stepstats.errors import InputError

MAX_DEVICES = 1024
_SLOWEST, _LARGEST = 1e-6, 1e24  # Within these, no product of figures overflows.
# The JSON of a placement also serves as a cluster file. These are its other keys.
_KEYS_OF_RESULTS = {
    *("launches", "kind", "step_ns", "one_device_ns", "over_bytes", "notes", "loads", "nodes"),
    *("microbatches", "schedule", "split_points", "possible_split_points", "stages", "time_source"),
    *("device_map", "device_map_bytes", "device_map_over_bytes"),
}


class Device(NamedTuple):
    """One device of a `Cluster`, with its memory and its speed."""

    name: str
    memory_bytes: int | None = None  # None for no limit.
    speed: float = 1.0  # Relative to the device that was measured: at 2, everything takes half as long.


class Link(NamedTuple):
    """The connection between two devices.

    A transfer takes latency + bytes / bandwidth, in each direction. The defaults are about those of PCIe 4 x16.
    """

    bytes_per_second: float = 25e9
    latency_ns: float = 10_000

    def transfer_ns(self, size: Any) -> Any:
        """Return how many nanoseconds a transfer of `size` bytes takes."""
        return self.latency_ns + size * (1e9 / self.bytes_per_second)


@dataclass(frozen=True)
class Cluster:
    """The devices on which a model can be placed, and the links between them.

    Example:
        from stepstats.graph.placement import Cluster, Device, Link

        devices = [Device("cuda:0", memory_bytes=24 << 30), Device("cuda:1", speed=2)]
        cluster = Cluster(devices, Link(bytes_per_second=50e9))
    """

    devices: Sequence[Device]
    link: Link = field(default_factory=Link)  # Between any two devices that `links` does not name.
    links: Mapping[tuple[str, str], Link] = field(default_factory=dict)

    def __post_init__(self) -> None:
        names = self.names
        if not 0 < len(names) <= MAX_DEVICES:
            raise InputError(f"there must be from 1 to {MAX_DEVICES:,} devices")
        if not all(isinstance(name, str) and name for name in names) or len(set(names)) < len(names):
            raise InputError("each device needs a name of its own")
        for device in self.devices:
            _check(device.speed, _SLOWEST, f"the speed of {device.name}")
            _check(0 if device.memory_bytes is None else device.memory_bytes, 0, f"the memory of {device.name}")
        for link in (self.link, *self.links.values()):
            _check(link.bytes_per_second, _SLOWEST, "a link's bandwidth")
            _check(link.latency_ns, 0, "a link's latency")
        if unknown := [name for pair in self.links for name in pair if name not in names]:
            raise InputError(f"a link leads to {unknown[0]}, which is not among the devices")

    @property
    def names(self) -> list[str]:
        """The names of the devices, in order."""
        return [device.name for device in self.devices]

    @property
    def capacities(self) -> list[float]:
        """The memory of each device in bytes, or infinity if it has no limit."""
        return [math.inf if device.memory_bytes is None else device.memory_bytes for device in self.devices]

    def link_between(self, first: int, second: int) -> Link:
        """Return the link between the devices at the indexes `first` and `second`."""
        pair = self.devices[first].name, self.devices[second].name
        return self.links.get(pair) or self.links.get((pair[1], pair[0])) or self.link

    def to_json(self) -> dict[str, Any]:
        """Return the cluster as a dict with the keys `devices`, `link` and `links`."""
        return {
            "devices": [device._asdict() for device in self.devices],
            "link": self.link._asdict(),
            "links": [{"between": list(pair), **link._asdict()} for pair, link in self.links.items()],
        }

    @staticmethod
    def from_json(body: Mapping[str, Any]) -> "Cluster":
        """Return the cluster that `body` describes, in the form of `to_json()`.

        An unknown key raises InputError, because a misspelt key would otherwise leave a default in place.
        """
        try:
            file = msgspec.convert({key: body[key] for key in body if key not in _KEYS_OF_RESULTS}, _ClusterFile)
        except msgspec.ValidationError as error:
            raise InputError(str(error)) from error
        link = file.link.over(Link())
        devices = [Device(each.name, each.memory_bytes, each.speed) for each in file.devices]  # type: ignore[arg-type]
        return Cluster(devices, link, {each.between: each.over(link) for each in file.links})


def _check(value: object, lowest: float, what: str) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not lowest <= value <= _LARGEST:
        raise InputError(f"{what} must be a number {'above' if lowest else 'from'} 0, not {value!r}")


class _DeviceEntry(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    memory_bytes: int | float | None = None
    speed: float = 1.0


class _LinkEntry(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    bytes_per_second: float | msgspec.UnsetType = msgspec.UNSET
    latency_ns: int | float | msgspec.UnsetType = msgspec.UNSET

    def over(self, usual: Link) -> Link:
        given = {name: getattr(self, name) for name in Link._fields}
        return usual._replace(**{name: value for name, value in given.items() if value is not msgspec.UNSET})


class _PairEntry(_LinkEntry):
    between: tuple[str, str]


class _ClusterFile(msgspec.Struct, forbid_unknown_fields=True):
    devices: list[_DeviceEntry]
    link: _LinkEntry = msgspec.field(default_factory=_LinkEntry)
    links: list[_PairEntry] = []
