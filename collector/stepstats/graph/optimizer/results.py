"""What each pass did to each graph."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stepstats import text
from stepstats.analysis.costs.model import CostModel
from stepstats.graph.model import Graph
from stepstats.graph.node import Node
from stepstats.protos import GraphDef

MAIN_GRAPH = ""
# They compute nothing, so they need no measurement.
_FREE_OPS = frozenset({"Const", "NoOp", "Identity", "Placeholder", "placeholder", "get_attr", "output", "constant"})


class Size(NamedTuple):
    nodes: int
    edges: int
    predicted_ns: int | None = None  # The nodes' measured times in a step, added up. None without costs.
    unmeasured: int = 0  # Nodes that the prediction leaves out: they never ran, or have been rewritten since.


@dataclass
class PassResult:
    name: str
    iteration: int  # It counts from 1.
    before: Size
    after: Size
    time_ns: int
    changed: bool = False
    error: str = ""  # If it failed, and so was rolled back.
    notes: list[str] = field(default_factory=list)
    # Nodes that now have another op or other attributes, or are new, and those that were so replaced or removed.
    written: frozenset[str] = field(default=frozenset(), repr=False)
    erased: frozenset[str] = field(default=frozenset(), repr=False)


@dataclass
class GraphResult:
    name: str  # A function's, or MAIN_GRAPH.
    before: Size
    after: Size
    passes: list[PassResult] = field(default_factory=list)
    ending: str = ""  # Why no more passes ran.


@dataclass
class Result:
    """The optimized graph, and what each pass did. Print it for a table of each graph and pass."""

    graph: Graph
    original: Graph
    keep: tuple[str, ...]
    feeds: tuple[str, ...]
    costs: CostModel | None
    graphs: list[GraphResult] = field(default_factory=list)  # The main graph first.
    dropped: tuple[str, ...] = ()  # Passes left out because measurements were against them.
    timed_out: bool = False

    def to_graph_def(self) -> GraphDef:
        """Return the optimized graph as a `GraphDef`."""
        return self.graph.to_graph_def()

    def to_fx(self) -> Any:
        """Return the optimized graph as a `GraphModule` or an `ExportedProgram`, whichever it came from."""
        return self.graph.to_fx()

    @property
    def errors(self) -> list[str]:
        """A message for each pass that failed and was undone."""
        failed = ((graph, each) for graph in self.graphs for each in graph.passes if each.error)
        return [f"{each.name} failed on {_title(graph)}, and was undone: {each.error}" for graph, each in failed]

    @property
    def effective_passes(self) -> list[str]:
        """The names of the passes that changed something."""
        return list(dict.fromkeys(each.name for graph in self.graphs for each in graph.passes if each.changed))

    def to_json(self) -> dict[str, Any]:
        """Return what each pass did, as a dict that `json.dumps` accepts."""

        def sizes(entry: GraphResult | PassResult) -> dict[str, Any]:
            return {"name": entry.name, "before": entry.before._asdict(), "after": entry.after._asdict()}

        keys = "iteration", "time_ns", "changed", "error", "notes"
        graphs = [
            sizes(graph)
            | {
                "ending": graph.ending,
                "passes": [sizes(p) | {key: getattr(p, key) for key in keys} for p in graph.passes],
            }
            for graph in self.graphs
        ]
        return {"graphs": graphs, "dropped": list(self.dropped), "timed_out": self.timed_out}

    def __str__(self) -> str:
        lines = [line for graph in self.graphs for line in _lines(graph)]
        lines += [f"{name} is left out: measurements were against it" for name in self.dropped]
        return "\n".join(map(text.printable, lines))


class Predictor:
    """A measurement holds for a node only while its op and attributes are those that were measured."""

    def __init__(self, measured: Graph, costs: CostModel | None) -> None:
        self._measured = measured
        self.times = None if costs is None else node_times(measured, costs)

    def size(self, graph: Graph) -> Size:
        if self.times is None:
            return Size(len(graph), graph.edge_count())
        total, unmeasured = 0.0, 0
        for node in graph:
            if node.name in self.times and does_the_same(node, self._measured[node.name]):
                total += self.times[node.name]
            else:
                unmeasured += node.op not in _FREE_OPS
        return Size(len(graph), graph.edge_count(), round(total) if self.times else None, unmeasured)


def node_times(graph: Graph, costs: CostModel) -> dict[str, float]:
    """The median time in a step, of each node that was measured."""
    if graph.origin is not None:
        from stepstats.graph.pytorch import calls

        return calls.node_times(graph, costs)
    found = ((node.name, costs.get(node.name, node.device)) for node in graph)
    return {name: cost.time.p50_ns for name, cost in found if cost is not None}


def does_the_same(first: Node, second: Node) -> bool:
    """Return whether two nodes do the same operation, whatever their inputs are."""
    is_same_call = first.op == second.op and first.call is second.call and first.device == second.device
    return is_same_call and (first.source is second.source or first.source == second.source)


def _title(graph: GraphResult) -> str:
    return f"function {graph.name}" if graph.name else "the main graph"


def _lines(graph: GraphResult) -> Iterator[str]:
    before, after = graph.before, graph.after
    summary = f"{before.nodes:,} -> {after.nodes:,} nodes, {before.edges:,} -> {after.edges:,} edges"
    if before.predicted_ns is not None:
        summary += f", predicted {_prediction(before)} -> {_prediction(after)}"
    yield f"{_title(graph).removeprefix('the ')}: {summary}; {graph.ending}"
    if graph.passes:
        width = max(len(each.name) for each in graph.passes)
        predicted = "  predicted" if before.predicted_ns is not None else ""
        yield f"  {'#':>2} {'pass':<{width}} {'nodes':>18} {'edges':>18} {'time':>9}{predicted}"
    said: set[str] = set()
    for each in graph.passes:
        counts = (f"{new:,} ({new - old:+,})" for old, new in zip(each.before[:2], each.after[:2], strict=True))
        row = f"  {each.iteration:>2} {each.name:<{width}} " + " ".join(f"{count:>18}" for count in counts)
        row += f" {text.duration(each.time_ns):>9}"
        yield row + (f"  {_prediction(each.after)}" if each.after.predicted_ns is not None else "")
        for remark in [*([f"failed, and was undone: {each.error}"] if each.error else []), *each.notes]:
            if remark not in said:
                said.add(remark)
                yield f"       {remark}"


def _prediction(size: Size) -> str:
    return text.duration(size.predicted_ns or 0) + (f" + {size.unmeasured:,} unmeasured" if size.unmeasured else "")
