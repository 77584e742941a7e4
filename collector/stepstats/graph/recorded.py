"""The graph of a recorded step."""

from stepstats.analysis.costs.model import CostModel
from stepstats.formats.tensorflow import op_graph
from stepstats.formats.tensorflow.run_metadata import step_with_graph
from stepstats.graph.model import Graph
from stepstats.trace.model import Trace


def to_graph(trace: Trace, step: int | None = None) -> Graph:
    """A name that ran several times is one node. Where that would close a cycle, its later inputs are left out."""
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
