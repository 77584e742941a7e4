"""The meta-optimizer: the main graph, then each function that it can reach, and what measurements say of them."""

import hashlib
import time
from collections.abc import Callable, Collection, Iterable
from typing import Any

from stepstats.analysis.costs.model import CostModel
from stepstats.analysis.costs.node_cost import parse_input
from stepstats.errors import InputError
from stepstats.garbage import paused_gc
from stepstats.graph.functions import INTERFACE, FunctionLibrary
from stepstats.graph.graphdef.facts import SOURCES
from stepstats.graph.model import Graph
from stepstats.graph.optimizer.config import OptimizerConfig
from stepstats.graph.optimizer.passes import Context, Feedback
from stepstats.graph.optimizer.pipeline import TIMED_OUT, run_on_functions, run_passes
from stepstats.graph.optimizer.registry import make_pass
from stepstats.graph.optimizer.results import MAIN_GRAPH, Result, node_times
from stepstats.graph.partition.signatures import Signatures
from stepstats.trace.devices import device_type

Measurement = float | CostModel  # A step's time in nanoseconds, or the costs of its nodes.


class MetaOptimizer:
    """Runs passes that simplify a graph, and learns from measurements which passes to leave out.

    It never changes the graph that you give it.

    Args:
        config: Which passes run, and how.
        options: The fields of `OptimizerConfig` as keywords, instead of `config`.
    """

    def __init__(self, config: OptimizerConfig | None = None, /, **options: Any) -> None:
        if config is not None and options:
            raise TypeError("give either a configuration or keywords")
        self.config = config or OptimizerConfig(**options)
        self._order = self.config.order()
        self.passes = {name: make_pass(name, self.config.parameters_of(name)) for name in self._order}
        self._dropped: dict[bytes, set[str]] = {}  # The names of the dropped passes, by the graph's fingerprint.

    @paused_gc()
    def optimize(
        self, source: Any, keep: Iterable[str] = (), *, feeds: Iterable[str] = (), costs: CostModel | None = None
    ) -> Result:
        """Optimize a graph, and return the `Result`. `source`, `keep`, `feeds` and `costs` are as in `optimize()`."""
        graph = Graph.of(source).copy()
        graph.sort()
        keep, feeds = _node_names(graph, keep, "keep"), _node_names(graph, feeds, "feed")
        dropped = self._dropped.get(_fingerprint(graph), ()) if self._dropped else ()
        return self._optimize(graph, keep, feeds, costs, dropped)

    def feedback(self, result: Result, *, before: Measurement, after: Measurement) -> Result:
        """Tell the optimizer how fast the original and the optimized graph ran.

        If the graph has become slower, the passes that caused it are dropped for this graph. With cost models, those
        are the passes whose nodes take longer than the nodes that they replaced. With plain times, or if there is no
        such pass, they are all passes that wrote a node, or else all that changed anything. `tune()` finds them by
        trying instead.

        Args:
            result: What `optimize()` returned.
            before: The original graph's step time in nanoseconds, or a `CostModel` of its run.
            after: The same kind of measurement for the optimized graph.

        Returns:
            The result to use from now on.
        """
        old = node_times(result.original, before) if isinstance(before, CostModel) else None
        new = node_times(result.graph, after) if isinstance(after, CostModel) else None
        if (old is None) != (new is None) or old == {} or new == {}:
            raise InputError("before and after must both be times, or both be costs of these graphs' nodes")
        before_ns, after_ns = _total(before, old), _total(after, new)
        blamed = _blamed(result, old, new) if self._is_slower(after_ns, before_ns) else set()
        costs = after if isinstance(after, CostModel) else None
        self._tell(result, before_ns, after_ns, costs, blamed)
        if not blamed and costs is None:
            return result
        costs = before if isinstance(before, CostModel) else result.costs
        return self.optimize(result.original, result.keep, feeds=result.feeds, costs=costs)

    def tune(
        self,
        source: Any,
        measure: Callable[[Graph], float],
        keep: Iterable[str] = (),
        *,
        feeds: Iterable[str] = (),
        costs: CostModel | None = None,
    ) -> Result:
        """Optimize a graph, drop each pass without which it runs faster, and return the best `Result`.

        `measure` takes a `Graph`, runs it, and returns its time in nanoseconds. `source`, `keep`, `feeds` and `costs`
        are as in `optimize()`.
        """
        first = best = self.optimize(source, keep, feeds=feeds, costs=costs)
        before_ns = _total(measure(first.original.copy()), None)
        first_ns = best_ns = _total(measure(first.graph.copy()), None)
        for name in reversed(first.effective_passes):
            trial = self._optimize(first.original, first.keep, first.feeds, costs, {*best.dropped, name})
            if self._is_slower(best_ns, trial_ns := _total(measure(trial.graph.copy()), None)):
                best, best_ns = trial, trial_ns
        if self._is_slower(best_ns, before_ns):
            best = self._optimize(first.original, first.keep, first.feeds, costs, self._order)
        self._tell(first, before_ns, first_ns, None, set(best.dropped))
        return best

    def _is_slower(self, time_ns: float, other_ns: float) -> bool:
        return time_ns > other_ns * (1 + self.config.tolerance)

    def _tell(
        self, result: Result, before_ns: float, after_ns: float, costs: CostModel | None, blamed: set[str]
    ) -> None:
        if blamed:
            self._dropped.setdefault(_fingerprint(result.original), set()).update(blamed)
        effective = result.effective_passes
        for name, each in self.passes.items():
            if name not in result.dropped:
                each.feedback(Feedback(result.graph, before_ns, after_ns, costs, name in effective, name in blamed))

    def _optimize(
        self,
        graph: Graph,
        keep: tuple[str, ...],
        feeds: tuple[str, ...],
        costs: CostModel | None,
        dropped: Collection[str],
    ) -> Result:
        config = self.config
        deadline = None if config.timeout_s is None else time.monotonic() + config.timeout_s
        result = Result(
            graph, graph, keep, feeds, costs, dropped=tuple(name for name in self.passes if name in dropped)
        )
        passes = [(name, self.passes[name]) for name in self._order if name not in dropped]
        if len(graph) >= config.min_graph_nodes and passes:
            graph = _with_reachable_functions(graph)

        context = Context(graph, *_protected(graph, keep, feeds), costs, MAIN_GRAPH, deadline)
        graph, main = run_passes(graph, context, passes, config)
        result.graphs.append(main)
        if main.passes:
            graph = _with_reachable_functions(graph)
            if config.optimize_functions and graph.library.function:
                graph = run_on_functions(graph, context, passes, config, result.graphs)
            ran = {each.name for each in main.passes}
            is_settled = {"pruning", "implementation_selection"} <= ran and not result.errors and _are_placed(graph)
            graph = _with_reachable_functions(graph, with_equivalents=not is_settled)
        result.graph, result.timed_out = graph, any(each.ending == TIMED_OUT for each in result.graphs)
        return result


def optimize(
    source: Any, keep: Iterable[str] = (), *, feeds: Iterable[str] = (), costs: CostModel | None = None, **options: Any
) -> Result:
    """Simplify a graph without changing what it computes, as `stepstats optimize` does.

    Args:
        source: Anything that `Graph.of()` accepts. It is not changed.
        keep: The nodes or outputs that you will fetch. By default, every node that no other node uses is kept.
        feeds: The nodes or outputs whose values you will supply.
        costs: The measured costs of a run of this graph.
        options: The fields of `OptimizerConfig`.

    Returns:
        The optimized graph, and what each pass did.

    Example:
        from stepstats.graph import optimize
        from stepstats.protos import GraphDef

        graph = GraphDef()
        graph.node.add(name="x", op="Placeholder").attr["dtype"].type = "DT_FLOAT"
        for name in ("y", "unused", "also_unused"):
            graph.node.add(name=name, op="Relu", input=["x"]).attr["T"].type = "DT_FLOAT"
        assert [node.name for node in optimize(graph, keep=["y"]).graph] == ["x", "y"]
    """
    return MetaOptimizer(**options).optimize(source, keep, feeds=feeds, costs=costs)


def _node_names(graph: Graph, references: Iterable[str], purpose: str) -> tuple[str, ...]:
    names = []
    for reference in [references] if isinstance(references, str) else references:
        name, index = (reference, 0) if reference in graph else parse_input(reference)
        if name not in graph:
            raise InputError(f"there is no node {reference!r} to {purpose}")
        outputs = Signatures(graph).of(graph[name], "CPU").outputs if index > 0 else ()
        if outputs and outputs[0].argument and index >= len(outputs):
            raise InputError(f"{name} has no output {index} to {purpose}")
        names.append(name)
    return tuple(names)


def _protected(graph: Graph, keep: tuple[str, ...], feeds: tuple[str, ...]) -> tuple[frozenset[str], frozenset[str]]:
    """A caller goes on feeding the placeholders that the kept nodes needed, even if they no longer do."""
    if graph.origin is not None:
        if any(graph[name].op != "placeholder" for name in feeds):
            raise InputError("in a graph from PyTorch, only the placeholders can be fed")
        signatures = [entry.signature for entry in getattr(graph.origin, "module_call_graph", ()) if entry.signature]
        named = (argument.name for each in signatures for argument in (*each.inputs, *each.outputs))
        ends = (node.name for node in graph if node.op in ("placeholder", "output"))
        return frozenset({*keep, *ends, *(name for name in named if name in graph)}), frozenset()
    roots = set(keep) or graph.nodes.keys() - graph.consumers().keys()
    roots |= {node.name for node in graph if node.op in ("_Retval", "_Send", "_HostSend", "_Arg")}
    return frozenset(roots), frozenset({*feeds, *(n for n in graph.ancestors(roots) if graph[n].op in SOURCES)})


def _are_placed(graph: Graph) -> bool:
    """Whether every call to an implementation has its device, so that no other can be wanted later."""
    library = FunctionLibrary(graph.library)
    if not library.functions:
        return True
    calls = [*graph, *(node for function in library.functions.values() for node in function.node_def)]
    named = (name for node in calls if not device_type(node.device) for name in library.called_by(node))
    return not any(INTERFACE in library.functions[name].attr for name in named)


def _with_reachable_functions(graph: Graph, with_equivalents: bool = True) -> Graph:
    library = FunctionLibrary(graph.library)
    if len(reachable := library.reachable(graph, with_equivalents=with_equivalents)) < len(library.functions):
        graph = graph.copy()
        graph.set_library(library.to_message(reachable))
    return graph


def _fingerprint(graph: Graph) -> bytes:
    return hashlib.sha256(graph.to_graph_def().SerializeToString(deterministic=True)).digest()


def _total(measurement: Measurement, times: dict[str, float] | None) -> float:
    total = sum((times or {}).values()) if isinstance(measurement, CostModel) else float(measurement)
    if not 0 <= total < float("inf"):
        raise InputError(f"a measured time must be finite and not negative, unlike {total}")
    return total


def _blamed(result: Result, old: dict[str, float] | None, new: dict[str, float] | None) -> set[str]:
    changes = [each for graph in result.graphs for each in graph.passes if each.changed]
    added: dict[str, float] = {}
    if old is not None and new is not None:
        for name in {each.name for each in result.graphs[0].passes}:
            own = [each for each in result.graphs[0].passes if each.name == name]
            written, erased = set().union(*(e.written for e in own)), set().union(*(e.erased for e in own))
            added[name] = sum(new.get(node, 0) for node in written) - sum(old.get(node, 0) for node in erased)
    return (
        {name for name, time_ns in added.items() if time_ns > 0}
        or {each.name for each in changes if each.written}
        or {each.name for each in changes}
    )
