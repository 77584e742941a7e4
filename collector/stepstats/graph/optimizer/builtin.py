"""The built-in passes. Each has one form for TensorFlow's graphs, and one for PyTorch's that imports it."""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, fields
from typing import Annotated, Any

import msgspec

from stepstats.analysis.costs.model import CostModel
from stepstats.graph.graphdef import arithmetic, dependencies, folding, inlining, selection, subexpressions
from stepstats.graph.implementations.library import ImplementationLibrary
from stepstats.graph.model import Graph
from stepstats.graph.optimizer.passes import Context, Feedback, Pass

_Size = Annotated[int, msgspec.Meta(ge=0)]


@dataclass
class BuiltIn(Pass):
    """It leaves the graph that it is given as it is, and returns one with its producers first."""

    def __post_init__(self) -> None:
        for parameter in fields(self):
            kind: Any = parameter.type
            try:
                msgspec.convert(getattr(self, parameter.name), kind)
            except msgspec.ValidationError as error:
                raise TypeError(f"{parameter.name}: {error}") from error


@dataclass
class Pruning(BuiltIn):
    def run(self, graph: Graph, context: Context) -> Graph:
        if graph.origin is None:
            return dependencies.prune(graph, context)
        from stepstats.graph.pytorch import cleanup

        return cleanup.prune(graph, context)


@dataclass
class Inlining(BuiltIn):
    max_added_nodes: _Size = 100_000  # This limit is for a graph and its functions together.

    def __post_init__(self) -> None:
        super().__post_init__()
        self._main: Context | None = None
        self._callees: inlining.Callees | None = None
        self._room = self.max_added_nodes

    def run(self, graph: Graph, context: Context) -> Graph:
        if not context.function and context is not self._main:
            self._main, self._room = context, self.max_added_nodes
        if graph.origin is not None:
            from stepstats.graph.pytorch import calls

            result = calls.inline(graph, context, self._room)
        elif not graph.library.function:
            result = graph
        else:
            if self._callees is None or self._callees.header is not graph.header:
                self._callees = inlining.Callees(graph, context)
            result = inlining.inline(graph, context, self._callees, self._room)
        self._room -= max(len(result) - len(graph), 0)
        return result


@dataclass
class Subexpressions(BuiltIn):
    def __post_init__(self) -> None:
        super().__post_init__()
        self._callees: inlining.Callees | None = None

    def run(self, graph: Graph, context: Context) -> Graph:
        if graph.origin is None:
            if self._callees is None or self._callees.header is not graph.header:
                self._callees = inlining.Callees(graph, context)
            return subexpressions.merge(graph, context, self._callees)
        from stepstats.graph.pytorch import cleanup

        return cleanup.merge(graph, context)


@dataclass
class Folding(BuiltIn):
    max_bytes: _Size = 10 << 20  # This limits a node's inputs, and also its outputs.
    max_growth_bytes: _Size = 100 << 10  # By how much its outputs may be larger than its inputs.

    def run(self, graph: Graph, context: Context) -> Graph:
        if graph.origin is None:
            return folding.fold(graph, context, self.max_bytes, self.max_growth_bytes)
        from stepstats.graph.pytorch import constants

        return constants.fold(graph, context, self.max_bytes, self.max_growth_bytes)


@dataclass
class Arithmetic(BuiltIn):
    reassociate: bool = False  # Combine floating-point constants even where that rounds differently.

    def run(self, graph: Graph, context: Context) -> Graph:
        if graph.origin is None:
            return arithmetic.simplify(graph, context, self.reassociate)
        from stepstats.graph.pytorch import identities

        return identities.simplify_arithmetic(graph, context)


@dataclass
class Dependencies(BuiltIn):
    def run(self, graph: Graph, context: Context) -> Graph:
        if graph.origin is None:
            return dependencies.simplify(graph, context)
        from stepstats.graph.pytorch import identities

        return identities.remove(graph, context)


@dataclass
class Selection(BuiltIn):
    """It remembers the times of all the runs that it has heard of."""

    device: str = ""  # For calls that have none.

    def __post_init__(self) -> None:
        super().__post_init__()
        self._libraries: dict[bytes, ImplementationLibrary] = {}
        self._shapes: dict[str, Hashable] = {}
        self._learned: weakref.WeakSet[CostModel] = weakref.WeakSet()
        self._latest: ImplementationLibrary | None = None

    def run(self, graph: Graph, context: Context) -> Graph:
        if graph.origin is not None:
            from stepstats.graph.pytorch import calls

            return calls.select(graph, context)
        if not context.function or self._latest is None:
            self._latest = self._library_of(context.original)
            context.notes += self._latest.problems
            self._learn(context.original, context.costs)
        shapes = {} if context.function else self._shapes
        return selection.select(graph, context, self._latest, shapes, self.device)

    def feedback(self, feedback: Feedback) -> None:
        self._learn(feedback.graph, feedback.costs)

    def _library_of(self, graph: Graph) -> ImplementationLibrary:
        """Times carry over only between graphs whose functions are the same."""
        key = graph.library.SerializeToString(deterministic=True)
        if key not in self._libraries:
            self._libraries[key] = ImplementationLibrary(graph)
        return self._libraries[key]

    def _learn(self, graph: Graph, costs: CostModel | None) -> None:
        if costs is not None and costs not in self._learned and self._latest is not None:
            self._learned.add(costs)
            self._shapes |= self._latest.learn(graph, costs)


# The passes are in their default order.
BUILT_IN: dict[str, Callable[..., Pass]] = {
    "pruning": Pruning,
    "implementation_selection": Selection,
    "function_inlining": Inlining,
    "common_subexpressions": Subexpressions,
    "constant_folding": Folding,
    "arithmetic": Arithmetic,
    "dependency": Dependencies,
}
# Grappler's names for them.
ALIASES = {
    "implementation_selector": "implementation_selection",
    "function": "function_inlining",
    "common_subgraph_elimination": "common_subexpressions",
    "constfold": "constant_folding",
}
