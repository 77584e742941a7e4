"""The graph that the optimizer, partitioning and placement share."""

import dataclasses
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from stepstats.errors import InputError
from stepstats.graph.node import Node
from stepstats.protos import FunctionDefLibrary, GraphDef
from stepstats.text import printable

if TYPE_CHECKING:
    from stepstats.trace.model import Trace

LOOP_BACK_OPS = frozenset({"NextIteration", "RefNextIteration"})


@dataclass
class Graph:
    """A computation graph, as the optimizer, partitioning and placement use it.

    Make one with `Graph.of()`. `nodes` maps names to nodes in their original order, and you may edit it directly.
    Iterate over the graph to get its nodes, or index it by a node's name.

    Example:
        from stepstats import load
        from stepstats.graph import Graph

        graph = Graph.of(load("runs/example")[0])
        print([node.name for node in graph])
    """

    nodes: dict[str, Node] = field(default_factory=dict)
    # All of a GraphDef but its nodes: library, versions and so on. Shared between copies: replace it, never edit it.
    header: GraphDef = field(default_factory=GraphDef)
    origin: Any = None  # For a graph from PyTorch, the GraphModule or ExportedProgram that holds its weights.

    @staticmethod
    def of(source: Any) -> "Graph":
        """Return `source` as a Graph.

        It may be a `GraphDef` (ours or TensorFlow's), a torch.fx `GraphModule`, an `ExportedProgram`, a `Trace` or
        a Graph. Anything else raises TypeError.
        """
        from stepstats.trace.model import Trace

        if isinstance(source, Graph):
            return source
        if isinstance(source, Trace):
            return Graph.from_trace(source)
        if getattr(getattr(source, "DESCRIPTOR", None), "name", "") == "GraphDef":
            return Graph.from_graph_def(source)
        if any(base.__module__.startswith("torch.") for base in type(source).__mro__):
            return Graph.from_fx(source)
        raise TypeError(f"expected a GraphDef, a GraphModule, an ExportedProgram or a Trace, not {type(source)}")

    @staticmethod
    def from_graph_def(message: Any) -> "Graph":
        """Return the graph of a `GraphDef`. Later changes to `message` do not affect it."""
        # We copy through bytes, so that TensorFlow's own class works too, and the caller's later edits have no effect.
        whole = GraphDef.FromString(message.SerializeToString())
        graph = Graph()
        for node in whole.node:
            graph.add(Node.from_node_def(node))
        whole.ClearField("node")  # The nodes' messages live on, and are not copied.
        graph.header = whole
        graph.check_edges()
        return graph

    def to_graph_def(self) -> GraphDef:
        """Return the graph as a new `GraphDef`."""
        message = GraphDef()
        message.CopyFrom(self.header)
        for node in self:
            node.write_to(message.node.add())
        return message

    @staticmethod
    def from_fx(program: Any) -> "Graph":
        """Return the graph of a torch.fx `GraphModule` or an `ExportedProgram`. `program` is not changed."""
        from stepstats.graph import fx

        return Graph({node.name: node for node in fx.nodes_of(program)}, origin=program)

    def to_fx(self) -> Any:
        """Return a `GraphModule` or an `ExportedProgram`, whichever the graph came from. It shares their weights."""
        from stepstats.graph import fx

        if self.origin is None:
            raise TypeError("only a graph that came from torch.fx or torch.export converts back to one")
        return fx.to_program(self.topological_order(), self.origin)

    @staticmethod
    def from_trace(trace: "Trace", step: int | None = None) -> "Graph":
        """Return the graph of one `step` of `trace`: by default the last `ops` step, or else all the nodes that ran.

        A name that ran several times becomes one node. If that would make a cycle, its later inputs are left out.
        """
        from stepstats.analysis.costs.model import CostModel
        from stepstats.formats.tensorflow import op_graph
        from stepstats.formats.tensorflow.run_metadata import step_with_graph

        selected, costs = step_with_graph(trace, step), CostModel()
        costs.add(trace)
        graph = Graph.from_graph_def(op_graph.to_graph(selected, costs.gpus(trace.process.rank)))
        earlier: set[str] = set()
        for node in graph.copy():
            # A parameter is noted only as its first user runs, but it has no inputs, so it closes no cycle.
            late = {name for name in node.producers() if name not in earlier and graph[name].producers()}
            if late:
                graph.nodes[node.name] = node._replace(
                    inputs=tuple(port for port in node.inputs if port[0] not in late),
                    controls=tuple(name for name in node.controls if name not in late),
                )
            earlier.add(node.name)
        return graph

    def __len__(self) -> int:
        return len(self.nodes)

    def __iter__(self) -> Iterator[Node]:
        return iter(self.nodes.values())

    def __contains__(self, name: object) -> bool:
        return name in self.nodes

    def __getitem__(self, name: str) -> Node:
        return self.nodes[name]

    def __repr__(self) -> str:
        return f"<Graph of {len(self)} nodes and {self.edge_count()} edges>"

    @property
    def library(self) -> FunctionDefLibrary:
        """The graph's functions. Do not edit them: use `set_library()`."""
        return self.header.library

    def set_library(self, library: FunctionDefLibrary) -> None:
        """Replace the graph's functions with a copy of `library`."""
        header = GraphDef()
        header.CopyFrom(self.header)
        if library.ByteSize():
            header.library.CopyFrom(library)
        elif header.HasField("library"):
            header.library.Clear()
        self.header = header

    def copy(self) -> "Graph":
        """Return a graph whose `nodes` can be edited without changing this one."""
        return dataclasses.replace(self, nodes=dict(self.nodes))

    def add(self, node: Node) -> Node:
        """Add `node` and return it. Raises InputError if its name is taken."""
        if node.name in self.nodes:
            raise InputError(f"two nodes are named {printable(node.name)}")
        self.nodes[node.name] = node
        return node

    def edge_count(self) -> int:
        """Return the number of data edges and control edges."""
        return sum(len(node.inputs) + len(node.controls) for node in self)

    def check_edges(self) -> None:
        """Raise InputError if a node has an input that is not in the graph."""
        for node in self:
            for name in node.producers():
                if name not in self.nodes:
                    raise InputError(f"{printable(node.name)} has the input {printable(name)}, which is no node")

    def consumers(self) -> defaultdict[str, list[str]]:
        """Return, for each node, the names of the nodes that wait for it, once for each data or control edge."""
        found: defaultdict[str, list[str]] = defaultdict(list)
        for node in self:
            for name, _ in node.inputs:
                found[name].append(node.name)
            for name in node.controls:
                found[name].append(node.name)
        return found

    def ancestors(self, names: Iterable[str], stop_at: Container[str] = ()) -> set[str]:
        """Return `names` and all the nodes that they wait for. The search does not go past the nodes in `stop_at`."""
        seen = set(names)
        pending = list(seen)
        while pending:
            if (name := pending.pop()) not in stop_at:
                for producer in self.nodes[name].producers():
                    if producer not in seen:
                        seen.add(producer)
                        pending.append(producer)
        return seen

    def sort(self) -> None:
        """Put `nodes` in topological order."""
        self.nodes = {node.name: node for node in self.topological_order()}

    def topological_order(self) -> list[Node]:
        """Return the nodes with producers first, and otherwise as close to their present order as possible.

        The back edges of a loop are ignored. Any other cycle raises InputError.
        """
        nodes = self.nodes
        done: dict[str, Node] = {}
        entered: set[str] = set()
        for first in nodes:
            pending = [first]
            while pending:
                if (name := pending[-1]) in done:
                    pending.pop()
                    continue
                node = nodes[name]
                waiting = [each for each in node.producers() if each not in done]
                if waiting and node.op.endswith("Merge"):
                    waiting = [each for each in waiting if nodes[each].op not in LOOP_BACK_OPS]
                if not waiting:
                    done[pending.pop()] = node
                elif name in entered:
                    raise InputError(f"{printable(name)} depends on itself, and not through a loop's NextIteration")
                else:
                    entered.add(name)
                    pending.extend(reversed(waiting))
        return list(done.values())
