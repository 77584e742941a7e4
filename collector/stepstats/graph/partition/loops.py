"""Loops that span devices.

A device that receives something inside a loop has to know how often. It gets a loop of its own that carries no data,
turns on the real loop's condition, and lets each of its receives run once an iteration.
"""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from stepstats.errors import InputError
from stepstats.graph.model import Graph
from stepstats.graph.node import Node
from stepstats.graph.partition.devices import ENTERS, EXITS
from stepstats.graph.partition.signatures import FLOAT
from stepstats.protos import AttrValue, NodeDef

_ROOT = ""  # The frame outside all loops.
CONTROL_LOOP_PREFIX = "_cloop"


class Pacing(NamedTuple):
    merge: str  # It runs once in each iteration.
    edges: int  # How many of the node's inputs come from other devices.


class _Frame(NamedTuple):
    parent: str
    enter: Node


def typed(key: str, **attrs: AttrValue) -> NodeDef:
    """The attributes of a node that carries a float only for the sake of an edge."""
    return NodeDef(attr={key: AttrValue(type=FLOAT), **attrs})  # type: ignore[arg-type]


def empty_constant() -> NodeDef:
    value = AttrValue()
    value.tensor.dtype = FLOAT  # type: ignore[assignment]
    value.tensor.tensor_shape.dim.add(size=0)
    return typed("dtype", value=value)


def add_control_loops(graph: Graph, devices: dict[str, str], new_name: Callable[[str], str]) -> dict[str, Pacing]:
    """Adds to `graph` and `devices`. Returns the pacing of each node that has remote inputs inside a loop."""
    if not any(node.op in ENTERS for node in graph):
        return {}
    return _Loops(graph, devices, new_name).pace()


class _Loops:
    def __init__(self, graph: Graph, devices: dict[str, str], new_name: Callable[[str], str]) -> None:
        self._graph, self._devices, self._new_name = graph, devices, new_name
        self._frames: dict[str, _Frame] = {}
        self._conditions: dict[str, str] = {}
        self._input_frames: dict[str, str] = {}  # By node.
        self._merges: dict[tuple[str, str], str] = {}  # The Merge of each added loop, by frame and device.
        self._find_frames()

    def pace(self) -> dict[str, Pacing]:
        for node in self._graph.copy():
            if self._remote_inputs(node):
                self._add_loops(self._input_frames[node.name], node.name)
        counts = Counter({node.name: self._remote_inputs(node) for node in self._graph})
        return {
            name: Pacing(self._merges[self._input_frames[name], self._devices[name]], count)
            for name, count in counts.items()
            if count
        }

    def _remote_inputs(self, node: Node) -> int:
        if self._input_frames[node.name] == _ROOT:
            return 0
        return sum(self._devices[name] != self._devices[node.name] for name in node.producers())

    def _find_frames(self) -> None:
        output_frames: dict[str, str] = {}
        for node in self._graph.topological_order():
            around = {output_frames[name] for name in node.producers() if name in output_frames}
            if len(around) > 1:
                raise InputError(f"{node.name} has inputs from different loops")
            frame = self._input_frames[node.name] = around.pop() if around else _ROOT
            if node.op in ENTERS:
                name = node.attr["frame_name"].s.decode(errors="replace") if "frame_name" in node.attr else _ROOT
                if name == _ROOT or self._frames.setdefault(name, _Frame(frame, node)).parent != frame:
                    raise InputError(f"{node.name} enters a loop that has no name, or one that lies elsewhere")
                frame = name
            elif node.op in EXITS:
                if frame == _ROOT:
                    raise InputError(f"{node.name} leaves a loop, but is in none")
                frame = self._frames[frame].parent
            elif node.op == "LoopCond":
                self._conditions[frame] = node.name
            output_frames[node.name] = frame

    def _add_loops(self, frame: str, consumer: str) -> None:
        """For this frame and all around it, on the consumer's device."""
        device, missing = self._devices[consumer], []
        while frame != _ROOT and (frame, device) not in self._merges:
            missing.append(frame)
            frame = self._frames[frame].parent
        if not missing:
            return
        if frame == _ROOT:
            start = self._add(Node(self._new_name(consumer), "Const", source=empty_constant()), device, _ROOT).name
        else:
            start = self._merges[frame, device]
        # From the outer Merge, and not its Switch: in the outer loop's last turn the inner one still sends, if only
        # to say that it is dead.
        for frame in reversed(missing):
            self._merges[frame, device] = start = self._add_loop(frame, consumer, start)

    def _add_loop(self, frame: str, consumer: str, start: str) -> str:
        if frame not in self._conditions:
            raise InputError(f"the loop {frame} spans devices, but has no LoopCond")
        device, (parent, real_enter) = self._devices[consumer], self._frames[frame]
        enter, merge, switch, again = (self._new_name(CONTROL_LOOP_PREFIX + consumer) for _ in range(4))
        entering = typed(
            "T",
            frame_name=real_enter.attr["frame_name"],
            parallel_iterations=real_enter.attr.get("parallel_iterations", AttrValue(i=10)),
            is_constant=AttrValue(b=False),
        )
        self._add(Node(enter, "Enter", ((start, 0),), source=entering), device, parent)
        for node in (
            Node(merge, "Merge", ((enter, 0), (again, 0)), source=typed("T", N=AttrValue(i=2))),
            Node(switch, "Switch", ((merge, 0), (self._conditions[frame], 0)), source=typed("T")),
            Node(again, "NextIteration", ((switch, 1),), source=typed("T")),
        ):
            self._add(node, device, frame)
        return merge

    def _add(self, node: Node, device: str, input_frame: str) -> Node:
        self._devices[node.name], self._input_frames[node.name] = device, input_frame
        return self._graph.add(node)
