"""What a pass is, and what it is given."""

import functools
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from stepstats.analysis.costs.model import CostModel
from stepstats.graph.graphdef.facts import Facts
from stepstats.graph.model import Graph
from stepstats.graph.partition.signatures import Signatures


class DeadlineExceeded(TimeoutError):
    """Raised by `Context.check_deadline()` when the optimizer has used up its `timeout_s`."""


@dataclass
class Context:
    """What a pass needs to know about the graph that it is working on."""

    original: Graph  # The graph before any pass, which is what `costs` describes.
    keep: frozenset[str]  # These nodes must stay, with their names and their outputs.
    feeds: frozenset[str] = frozenset()  # Their values come from the caller, whatever their ops would give.
    costs: CostModel | None = None
    function: str = ""  # The name of the function whose body it is, or "" for the main graph.
    deadline: float | None = None  # It is a time on the clock of time.monotonic.
    notes: list[str] = field(default_factory=list)  # Append a line to have it shown with the pass's result.

    def check_deadline(self) -> None:
        """Raise DeadlineExceeded if the time is up. A slow pass should call this regularly."""
        if self.deadline is not None and time.monotonic() >= self.deadline:
            raise DeadlineExceeded("the deadline has passed")

    @functools.cached_property
    def facts(self) -> Facts:
        """Which nodes have no side effects, and the values of constants. This is only for TensorFlow's graphs."""
        return Facts(Signatures(self.original), self.keep, self.feeds)


class Feedback(NamedTuple):
    """What a measurement of the optimized graph showed. `Pass.feedback()` receives it."""

    graph: Graph
    before_ns: float
    after_ns: float
    costs: CostModel | None  # The costs of the optimized graph, if it was measured node by node.
    changed: bool  # Whether this pass changed the graph.
    dropped: bool  # Whether it will be left out for this graph from now on.


class Pass:
    """The base class of an optimizer's pass.

    An optimizer makes one instance, with the pass's parameters as keywords, and keeps it.
    """

    def run(self, graph: Graph, context: Context) -> Graph | None:
        """Edit `graph`, which is a copy with its nodes in topological order, or return a new graph.

        `context` says which nodes must stay.
        """
        raise NotImplementedError

    def feedback(self, feedback: Feedback) -> None:
        """Receive the `feedback` from each measurement. By default, this does nothing."""
