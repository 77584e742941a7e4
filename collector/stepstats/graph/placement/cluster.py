"""The devices to choose among, and their links."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stepstats.errors import InputError

MAX_DEVICES = 1024
_SLOWEST, _LARGEST = 1e-6, 1e24  # Within these, no product of figures overflows.


class Device(NamedTuple):
    name: str
    memory_bytes: int | None = None  # None for no limit.
    speed: float = 1.0  # Against the device that was measured: at 2, everything takes half as long.


class Link(NamedTuple):
    """A transfer takes latency + bytes / bandwidth, each way. The defaults are about those of PCIe 4 x16."""

    bytes_per_second: float = 25e9
    latency_ns: float = 10_000

    def transfer_ns(self, size: Any) -> Any:
        return self.latency_ns + size * (1e9 / self.bytes_per_second)


@dataclass(frozen=True)
class Cluster:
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
        return [device.name for device in self.devices]

    @property
    def capacities(self) -> list[float]:
        return [math.inf if device.memory_bytes is None else device.memory_bytes for device in self.devices]

    def link_between(self, first: int, second: int) -> Link:
        pair = self.devices[first].name, self.devices[second].name
        return self.links.get(pair) or self.links.get((pair[1], pair[0])) or self.link

    def to_json(self) -> dict[str, Any]:
        return {
            "devices": [device._asdict() for device in self.devices],
            "link": self.link._asdict(),
            "links": [{"between": list(pair), **link._asdict()} for pair, link in self.links.items()],
        }

    @staticmethod
    def from_json(body: Mapping[str, Any]) -> "Cluster":
        devices = [Device(**_fields(each, Device._fields, "device", "name")) for each in _list(body, "devices")]
        link, links = Link(**_fields(body.get("link", {}), Link._fields, "link")), {}
        for each in _list(body, "links"):
            figures = _fields(each, ("between", *Link._fields), "link", "between")
            match figures.pop("between"):
                case [str(first), str(second)]:
                    links[first, second] = link._replace(**figures)
                case _:
                    raise InputError("a link must be between two devices' names")
        return Cluster(devices, link, links)


def _check(value: object, lowest: float, what: str) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not lowest <= value <= _LARGEST:
        raise InputError(f"{what} must be a number {'above' if lowest else 'from'} 0, not {value!r}")


def _list(body: Mapping[str, Any], key: str) -> list[Any]:
    if not isinstance(found := body.get(key, []), list):
        raise InputError(f"{key} must be a list")
    return found


def _fields(body: object, known: Sequence[str], what: str, required: str = "") -> dict[str, Any]:
    """A misspelt key would quietly leave a default in force."""
    if not isinstance(body, dict) or (required and required not in body):
        raise InputError(f"each {what} must be an object" + f" with the key {required}" * bool(required))
    if unknown := body.keys() - set(known):
        raise InputError(f"a {what} has no {min(unknown)}, only {', '.join(known)}")
    return dict(body)
