"""Cost models, and the manager that holds one for each graph."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from stepstats.analysis.costs import cost_graph
from stepstats.analysis.costs.node_cost import NodeCost, parse_input
from stepstats.analysis.costs.totals import CostTotals
from stepstats.displayed import Displayed
from stepstats.protos import CostGraphDef, GraphDef
from stepstats.trace.model import Trace


class CostModel(Displayed):
    """The measured time and memory of each node, accumulated over steps.

    Index it by a node's name to get a `NodeCost`, or iterate over it to get all of them.

    Args:
        graph: A `GraphDef`. The model then covers that graph's nodes and uses its edges. Without a graph, it covers
            every recorded node, and the edges are the inputs that the nodes declared.
        totals: Totals to start from, such as the `totals` of another model.

    Example:
        from stepstats import CostModel, load

        model = CostModel()
        model.add(load("runs/example")[0])
        print(model["forward"].time.mean_ns)
    """

    def __init__(self, graph: GraphDef | None = None, *, totals: CostTotals | None = None) -> None:
        # We copy through bytes, so that TensorFlow's own class works too, and the caller's later edits have no effect.
        self.graph = None if graph is None else GraphDef.FromString(graph.SerializeToString())
        self.totals = totals or CostTotals()
        self._costs: dict[str, list[NodeCost]] | None = None
        self._nearest = cost_graph.Nearest[NodeCost](())

    def add(self, trace: Trace) -> None:
        """Add the steps of `trace` to the model."""
        totals = CostTotals()
        totals.add(trace)
        self.merge(totals)

    def merge(self, totals: CostTotals) -> None:
        keys = None
        if self.graph is not None:
            # Every partition has a _SOURCE, so only the device tells which is ours.
            names, device = {node.name for node in self.graph.node}, cost_graph.partition_device(self.graph)
            keys = [key for key in totals.rows if key.name in names or key[:2] == (cost_graph.SOURCE, device)]
        self.totals.merge(totals, keys)
        self._costs = None

    def __iter__(self) -> Iterator[NodeCost]:
        return (cost for costs in self._by_name().values() for cost in costs)

    def __len__(self) -> int:
        return sum(map(len, self._by_name().values()))

    def __contains__(self, name: object) -> bool:
        return name in self._by_name()

    def __getitem__(self, name: str) -> NodeCost:
        return self._by_name()[name][0]

    def get(self, name: str, device: str = "") -> NodeCost | None:
        """Return the cost of the node called `name`, or None if there is no such node.

        If it ran on several devices or ranks, the result is the one on `device`, or else the first.
        """
        return self._nearest.get(name, device) if name in self._by_name() else None

    def gpus(self, rank: int = 0) -> dict[str, int]:
        """Return, for each node of `rank` that used a GPU, the index of the GPU that it used most."""
        return self.totals.gpus(rank)

    def cost_graph(self) -> CostGraphDef:
        """Return the model as TensorFlow's `CostGraphDef` message."""
        message = CostGraphDef()
        self.append_to(message)
        return message

    def append_to(self, message: CostGraphDef) -> None:
        if self.graph is None:
            cost_graph.append_recorded(message, list(self))
        else:
            cost_graph.append_graph(message, self.graph, self.get)

    def _by_name(self) -> Mapping[str, list[NodeCost]]:
        if self._costs is None:
            declared = {node.name: node for node in self.graph.node} if self.graph is not None else {}
            costs: defaultdict[str, list[NodeCost]] = defaultdict(list)
            for cost in self.totals.node_costs().values():
                if (node := declared.get(cost.name)) is not None:
                    cost = dataclasses.replace(cost, op=node.op, inputs=tuple(node.input))
                costs[cost.name].append(cost)
            producers = cost_graph.Nearest(cost for own in costs.values() for cost in own)
            self._costs = {name: [_with_aliases(cost, producers) for cost in costs[name]] for name in costs}
            self._nearest = cost_graph.Nearest(iter(self))
        return self._costs


def _with_aliases(cost: NodeCost, producers: cost_graph.Nearest[NodeCost]) -> NodeCost:
    if not cost.outputs or not cost.inputs:
        return cost
    input_ids = []
    for name, port in map(parse_input, cost.inputs):
        if port >= 0:
            producer = producers.get(name, cost.device)
            input_ids.append(producer.outputs[port].allocation_id if producer and port in producer.outputs else 0)
    outputs = {
        slot: output._replace(alias_of_input=input_ids.index(output.allocation_id))
        if output.allocation_id > 0 and output.allocation_id in input_ids
        else output
        for slot, output in cost.outputs.items()
    }
    return dataclasses.replace(cost, outputs=outputs)


class CostModelManager:
    """Holds one `CostModel` for each graph. Graphs with equal contents count as the same graph.

    Iterate over it to get the models.
    """

    def __init__(self) -> None:
        self._models: dict[bytes | None, CostModel] = {}

    def __iter__(self) -> Iterator[CostModel]:
        return iter(self._models.values())

    def model(self, graph: GraphDef | None = None) -> CostModel:
        """Return the model of `graph`, and create it on first use. With no graph, the model covers every node."""
        key = None
        if graph is not None:
            key = GraphDef.FromString(graph.SerializeToString()).SerializeToString(deterministic=True)
        if key not in self._models:
            self._models[key] = CostModel(graph)
        return self._models[key]

    def add(self, trace: Trace, graph: GraphDef | None = None) -> None:
        """Add each step of `trace` to the models of the partition graphs that the step ran.

        If the trace does not say which graphs a step ran, the step goes to the model of `graph`.
        """
        for ran in trace.graphs:
            totals = CostTotals()
            totals.add(trace.select_steps(np.array(ran.steps, np.int64)))
            for partition in ran.partitions:
                self.model(GraphDef.FromString(partition)).merge(totals)
        if not trace.graphs:
            self.model(graph).add(trace)
        elif len(rest := np.setdiff1d(trace.steps["number"], [step for ran in trace.graphs for step in ran.steps])):
            self.model(graph).add(trace.select_steps(rest))

    def cost_graph(self) -> CostGraphDef:
        """Return all the models as one `CostGraphDef`, in which each node has a unique id."""
        message = CostGraphDef()
        for model in self:
            model.append_to(message)
        return message
