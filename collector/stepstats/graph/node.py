"""One node of a Graph, and the names of nodes and of their outputs."""

from collections.abc import Container, Iterable, Mapping
from typing import Any, NamedTuple

from stepstats.analysis.costs.node_cost import parse_input
from stepstats.protos import AttrValue, NodeDef

Port = tuple[str, int]  # A node's name, and the index of one of its outputs.

_BLANK = NodeDef()


class Node(NamedTuple):
    """One operation in a `Graph`.

    It is immutable, so that copies of a graph can share it. `node._replace(device=...)` returns a changed node.
    """

    name: str
    op: str
    inputs: tuple[Port, ...] = ()  # Each is a node's name and the index of one of its outputs.
    controls: tuple[str, ...] = ()  # Nodes that must have run first.
    device: str = ""
    # Holds the attributes, and any fields that we do not know. Its name, op, inputs and device do not count.
    # It is shared: never edit it.
    source: NodeDef = _BLANK
    call: Any = None  # In a graph from PyTorch, this has the call's target and arguments.

    @property
    def attr(self) -> Mapping[str, AttrValue]:
        """The node's attributes. Read them with `get`, because indexing a protobuf map adds the key."""
        return {} if self.source is _BLANK else self.source.attr

    def producers(self) -> list[str]:
        """Return the names of the nodes that this node waits for, once for each edge."""
        return [name for name, _ in self.inputs] + list(self.controls)

    def with_attrs(self, **attrs: AttrValue | None) -> "Node":
        """Return a copy of the node with `attrs` set. A value of None removes the attribute."""
        source = NodeDef()
        source.CopyFrom(self.source)
        for key, value in attrs.items():
            if value is not None:
                source.attr[key].CopyFrom(value)
            elif key in source.attr:
                del source.attr[key]
        return self._replace(source=source)

    @staticmethod
    def from_node_def(message: NodeDef) -> "Node":
        """Return the node that `message` describes."""
        return Node(message.name, message.op, *_edges(message.input), message.device, message)

    def write_to(self, message: NodeDef) -> None:
        """Replace the contents of `message` with this node."""
        message.CopyFrom(self.source)
        message.name, message.op, message.device = self.name, self.op, self.device
        if _edges(self.source.input) != (self.inputs, self.controls):  # Otherwise "x:0" keeps its spelling.
            message.input[:] = [*map(spell, self.inputs), *("^" + name for name in self.controls)]


class FreshNames:
    """Gives `<base>_<n>`, with one counter that rises until the name is free. `taken` may grow in the meantime."""

    def __init__(self, taken: Container[str], separator: str = "_") -> None:
        self._taken, self._separator, self._count = taken, separator, 0

    def numbered(self, base: str) -> str:
        while True:
            name = f"{base}{self._separator}{self._count}"
            self._count += 1
            if name not in self._taken:
                return name

    def like(self, name: str) -> str:
        """The name itself if it is free. Add it to `taken` before asking again."""
        return self.numbered(name) if name in self._taken else name


def spell(port: Port) -> str:
    """Return the port as it is written in the inputs of a NodeDef."""
    name, index = port
    return f"{name}:{index}" if index or (":" in name and parse_input(name) != port) else name


def _edges(references: Iterable[str]) -> tuple[tuple[Port, ...], tuple[str, ...]]:
    inputs, controls = [], []
    for reference in references:
        if reference[:1] == "^":
            controls.append(reference[1:])
        else:
            inputs.append(parse_input(reference) if ":" in reference else (reference, 0))
    return tuple(inputs), tuple(controls)
