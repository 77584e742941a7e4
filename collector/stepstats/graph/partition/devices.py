"""Which device each node is on, and which nodes must share one."""

import functools
from collections.abc import Iterable, Iterator

from stepstats.errors import InputError
from stepstats.graph.model import LOOP_BACK_OPS, Graph
from stepstats.graph.node import Node
from stepstats.graph.partition.signatures import RESOURCE, Signatures
from stepstats.trace.devices import DeviceSpec, split_device_name

ENTERS, EXITS = frozenset({"Enter", "RefEnter"}), frozenset({"Exit", "RefExit"})
SWITCHES = frozenset({"Switch", "RefSwitch", "_SwitchN"})

_FOLLOW_INPUT, _FOLLOW_CONSUMER = SWITCHES | EXITS, LOOP_BACK_OPS | {"Enter"}
# These only pass a resource on, or reach it from afar.
_NEED_NO_RESOURCE = frozenset({"PartitionedCall", "StatefulPartitionedCall", "RemoteCall", "_Retval"})
_LOCAL = {"job": "localhost", "replica": "0", "task": "0"}


@functools.lru_cache(maxsize=4096)
def full_name(device: str, default: str = "") -> str:
    """One spelling for `/gpu:0`, `GPU:0` and the rest. What is left out comes from `default`, or is the local task."""
    parts = dict(_LOCAL)
    for name in (default, device):
        if (spec := split_device_name(name)) is None or not _names_one_device(spec):
            raise InputError(f"{name} is no device name, such as /device:GPU:0")
        parts |= {key: value for key, value in spec._asdict().items() if value}
    if "type" not in parts:
        raise InputError(f"{device} does not say which device it is, as /device:GPU:0 does")
    task = f"/job:{parts['job']}/replica:{parts['replica']}/task:{parts['task']}"
    return f"{task}/device:{parts['type']}:{int(parts['number'])}"


def _names_one_device(spec: DeviceSpec) -> bool:
    numbers = [spec.replica or "0", spec.task or "0", spec.number if spec.type else "0"]
    return not spec.rest and all(number.isdecimal() for number in numbers)


def assigned_devices(graph: Graph, signatures: Signatures, default: str = "") -> dict[str, str]:
    """Each node's full device name. One that has none takes that of a node which it is colocated with."""
    devices = {node.name: node.device for node in graph}
    if not all(devices.values()):
        index = {name: number for number, name in enumerate(devices)}
        groups = group_numbers(len(index), ((index[a], index[b]) for a, b in colocations(graph, signatures)))
        of_group = {group: device for group, device in zip(groups, devices.values(), strict=True) if device}
        for name, group in zip(index, groups, strict=True):
            devices[name] = devices[name] or of_group.get(group, default)
            if not devices[name]:
                raise InputError(
                    f"{name} has no device: assign one, give a default device, or fetch only what you need"
                )
    devices = {name: full_name(device, default) for name, device in devices.items()}
    for follower, leader in control_flow_colocations(graph):
        devices[follower] = devices[leader]
    return devices


def colocations(graph: Graph, signatures: Signatures) -> Iterator[tuple[str, str]]:
    """Pairs of nodes that cannot be apart: by `_class`, or because one reaches into the other's memory."""
    first_in_class: dict[str, str] = {}
    nodes = graph.nodes
    for node in graph:
        if "_class" in node.source.attr:
            for entry in node.source.attr["_class"].list.s:
                if entry.startswith(b"loc:@"):
                    name = entry[5:].decode(errors="replace")
                    yield node.name, name if name in nodes else first_in_class.setdefault(name, node.name)
        if node.inputs and node.op not in _NEED_NO_RESOURCE:
            slots = signatures.of(node, "CPU").inputs
            if not slots:  # An op that we do not know may write to whatever it is given.
                slots = tuple(signatures.of(nodes[name], "CPU").output(port) for name, port in node.inputs)
            for (producer, _), slot in zip(node.inputs, slots, strict=False):
                if slot.is_reference or slot.dtype == RESOURCE:
                    yield node.name, producer


def control_flow_colocations(graph: Graph) -> Iterator[tuple[str, str]]:
    """Nodes that only route a tensor, each with the node whose device it takes, whatever it was assigned.

    A Switch that stays with its data sends nothing down the branch that is not taken, and a loop's back edge must
    not cross devices at all.
    """
    if not any(node.op in _FOLLOW_INPUT or node.op in _FOLLOW_CONSUMER for node in graph):
        return
    first_consumers: dict[str, Node] = {}
    for node in graph:
        for producer, _ in node.inputs:
            first_consumers.setdefault(producer, node)
    for node in graph.topological_order():
        if node.op in _FOLLOW_INPUT and node.inputs:
            yield node.name, node.inputs[0][0]
        elif node.op in _FOLLOW_CONSUMER and node.name in first_consumers:
            yield node.name, first_consumers[node.name].name


def group_numbers(count: int, pairs: Iterable[tuple[int, int]]) -> list[int]:
    """For each of `count` items, the lowest one that a chain of pairs joins it to."""
    leaders = list(range(count))

    def find(item: int) -> int:
        while leaders[item] != item:
            leaders[item] = leaders[leaders[item]]
            item = leaders[item]
        return item

    for first, second in pairs:
        first, second = find(first), find(second)
        leaders[max(first, second)] = min(first, second)
    for item in range(count):
        leaders[item] = leaders[leaders[item]]
    return leaders
