"""Gives each node of a graph a device."""

import dataclasses
import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stepstats.analysis.costs.model import CostModel
from stepstats.analysis.costs.node_cost import NodeCost, TimeSource
from stepstats.analysis.costs.totals import CostTotals
from stepstats.errors import InputError
from stepstats.garbage import paused_gc
from stepstats.graph.model import Graph
from stepstats.graph.partition.devices import colocations, control_flow_colocations, full_name, group_numbers
from stepstats.graph.partition.signatures import OUTPUT_TYPES, Signatures
from stepstats.graph.placement.cluster import Cluster, Device
from stepstats.graph.placement.heuristics import Groups, on_one_device
from stepstats.graph.placement.problem import to_problem
from stepstats.graph.placement.schedule import Simulator
from stepstats.graph.placement.search import search
from stepstats.protos import AttrValue, GraphDef
from stepstats.trace.devices import device_type
from stepstats.trace.model import Trace

HOST = "CPU:0"

_ADDED = re.compile(r"_|.*/_\d+$")  # A session or partitioning adds nodes with such names.


class DeviceLoad(NamedTuple):
    device: str
    nodes: int
    busy_ns: int
    peak_bytes: int
    over_bytes: int


@dataclass(frozen=True)
class Placement:
    """A device for each node of a graph. Its times and sizes are predictions."""

    cluster: Cluster
    nodes: Mapping[str, str]  # The device of each node.
    step_ns: int
    one_device_ns: int  # The step's time on the fastest device alone, if it had enough memory.
    loads: Sequence[DeviceLoad]
    notes: Sequence[str]
    graph: Graph = field(repr=False)  # The graph before placement.
    costs: Mapping[str, NodeCost] = field(repr=False)

    @property
    def over_bytes(self) -> int:
        """The most bytes by which any device exceeds its memory. It is 0 if everything fits."""
        return max(load.over_bytes for load in self.loads)

    def to_graph_def(self) -> GraphDef:
        """Return the graph as a `GraphDef` in which each node has its device."""
        return placed_graph_def(self.graph, self.nodes, self.costs)

    def to_json(self) -> dict[str, Any]:
        """Return the placement as `stepstats place --json` prints it."""
        return {
            "kind": "nodes",
            **self.cluster.to_json(),
            "step_ns": self.step_ns,
            "one_device_ns": self.one_device_ns,
            "over_bytes": self.over_bytes,
            "loads": [load._asdict() for load in self.loads],
            "notes": self.notes,
            "nodes": self.nodes,
        }


@paused_gc()
def place_nodes(
    graph: Any, costs: CostModel, cluster: Cluster, *, pinned: Mapping[str, str] | None = None, effort: float = 1
) -> Placement:
    """Choose a device for each node of a graph, so that a step is as fast as possible.

    Args:
        graph: Anything that `Graph.of()` accepts.
        costs: The measured costs of the graph's nodes.
        cluster: The devices and their links.
        pinned: Fixed devices for some nodes, by name. Pin every node to get a prediction for your own placement.
        effort: How long to search. 10 searches ten times as long as the default.

    Returns:
        The fastest placement found that fits in memory. If none fits, the result is the nearest to fitting, and its
        `over_bytes` is above 0.
    """
    graph, by_name = Graph.of(graph), costs_by_name(costs)
    signatures = Signatures(graph)
    problem = to_problem(graph, by_name, signatures)
    if not problem.names:
        raise InputError("none of the graph's nodes was recorded")
    cluster, leaders, allowed = _constraints(graph, signatures, cluster, pinned or {})
    numbers: dict[str, int] = {}  # This maps the leader of each group that runs to the group's number.
    of_node = [numbers.setdefault(leaders[name], len(numbers)) for name in problem.names]
    groups, simulator = Groups(of_node, [allowed[leader] for leader in numbers]), Simulator(problem, cluster)

    _, step_ns, choice, peaks, _ = search(simulator, groups, _present_choice(graph, cluster, numbers, groups), effort)
    devices = [choice[group] for group in of_node]
    names, slowness = cluster.names, simulator.slowness
    nodes = {
        name: names[choice[numbers[leader]] if leader in numbers else allowed[leader][0]]
        for name, leader in leaders.items()
    }
    counts, busy = [0] * len(names), [0.0] * len(names)
    for device, time in zip(devices, problem.times, strict=True):
        counts[device] += 1
        busy[device] += time * slowness[device]
    loads = [
        DeviceLoad(name, count, round(time), peak, round(max(peak - capacity, 0)))
        for name, count, time, peak, capacity in zip(names, counts, busy, peaks, cluster.capacities, strict=True)
    ]
    unsized = [problem.names[problem.producers[t]] for t in sorted(problem.unknown_sizes) if problem.consumers[t]]
    notes = _notes(graph, by_name, problem.names, unsized)
    alone = round(sum(problem.times) * min(slowness))
    return Placement(cluster, nodes, round(step_ns), alone, loads, notes, graph, by_name)


def cost_model_of(traces: Sequence[Trace]) -> CostModel:
    totals = CostTotals()
    for trace in traces:
        totals.add(trace)
    return CostModel(totals=totals)


def costs_by_name(costs: CostModel) -> dict[str, NodeCost]:
    """For a name that ran on several devices, where it ran most often."""
    return {cost.name: cost for cost in sorted(costs.totals.node_costs().values(), key=lambda cost: cost.count)}


def placed_graph_def(graph: Graph, devices: Mapping[str, str], costs: Mapping[str, NodeCost]) -> GraphDef:
    """An op that TensorFlow does not know also gets its recorded types, which partitioning needs."""
    message, signatures = graph.to_graph_def(), Signatures(graph)
    for node, written in zip(graph, message.node, strict=True):
        written.device = full_name(devices[node.name])
        outputs = costs[node.name].outputs if node.name in costs and not signatures.is_known(node.op) else None
        if outputs and max(outputs) < 2 * len(outputs):
            types = [outputs[port].dtype if port in outputs else 0 for port in range(max(outputs) + 1)]
            written.attr[OUTPUT_TYPES].list.CopyFrom(AttrValue.ListValue(type=types))  # type: ignore[arg-type]
    return message


def _full_or_plain(name: str) -> str:
    try:
        return full_name(name)
    except InputError:
        return name


def _constraints(
    graph: Graph, signatures: Signatures, cluster: Cluster, pinned: Mapping[str, str]
) -> tuple[Cluster, dict[str, str], dict[str, tuple[int, ...]]]:
    """Each node's group, as one of its nodes, and each group's devices. The host is added if some op needs it."""
    names, index = list(graph.nodes), {name: number for number, name in enumerate(graph.nodes)}
    pairs = itertools.chain(colocations(graph, signatures), control_flow_colocations(graph))
    groups = group_numbers(len(names), ((index[first], index[second]) for first, second in pairs))
    leaders = {name: names[group] for name, group in zip(names, groups, strict=True)}
    devices = list(map(_full_or_plain, cluster.names))
    if len(set(devices)) < len(devices):
        raise InputError("two of the devices' names are spellings of the same one")
    types = [device_type(name) if "/device:" in name else "" for name in devices]
    everywhere = tuple(range(len(devices)))
    allowed = dict.fromkeys(leaders.values(), everywhere)

    for kind in {"CPU", "GPU"}.intersection(types):
        for node in graph:
            if not signatures.of(node, kind).has_kernel and signatures.of(node, "CPU").has_kernel:
                allowed[leaders[node.name]] = tuple(d for d in allowed[leaders[node.name]] if types[d] != kind)
    if not all(allowed.values()):
        allowed = {leader: each or (len(devices),) for leader, each in allowed.items()}
        cluster = dataclasses.replace(cluster, devices=[*cluster.devices, Device(HOST)])
        devices.append(full_name(HOST))

    numbers, first_pinned = {name: number for number, name in enumerate(devices)}, dict[str, str]()
    for name, device in pinned.items():
        if name not in leaders:
            raise InputError(f"no node is named {name}")
        if (number := numbers.get(_full_or_plain(device))) is None:
            raise InputError(f"{name} is on {device}, which is not among the devices")
        other = first_pinned.setdefault(leaders[name], name)
        if number not in allowed[leaders[name]]:
            reason = (
                f"{other} has to be with it" if other != name else "it, or a node that stays with it, has no kernel"
            )
            raise InputError(f"{name} cannot be on {device}: {reason}")
        allowed[leaders[name]] = (number,)
    return cluster, leaders, allowed


def _present_choice(graph: Graph, cluster: Cluster, leaders: Mapping[str, int], groups: Groups) -> list[list[int]]:
    """The devices that the graph already has, if they are several of ours."""
    numbers = {_full_or_plain(name): number for number, name in enumerate(cluster.names)}
    present = {device: numbers.get(_full_or_plain(device), -1) for device in {node.device for node in graph} if device}
    if len(set(present.values()) - {-1}) < 2:
        return []
    choice = on_one_device(groups, 0)
    for leader, group in leaders.items():
        if (device := present.get(graph[leader].device, -1)) in groups.allowed[group]:
            choice[group] = device
    return [choice]


def _notes(graph: Graph, costs: Mapping[str, NodeCost], running: Sequence[str], unsized: Sequence[str]) -> list[str]:
    known = [costs[name] for name in running if name in costs]
    findings = {
        "nodes with no recorded cost, counted as free": [n for n in running if n not in costs and graph[n].inputs],
        "recorded nodes that are not in the graph, left out": [
            n for n in costs if n not in graph and not _ADDED.match(n)
        ],
        "tensors of no known size, counted as empty": unsized,
        "nodes with only a host time, though the job used a GPU": [c.name for c in known if c.may_lack_gpu_time],
        "nodes timed only in ops steps, which inflates them": [
            cost.name for cost in known if cost.source is TimeSource.INFLATED_HOST
        ],
    }
    return [f"{finding}: {len(names):,}, such as {names[0]}" for finding, names in findings.items() if names]
