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
    """The optimizer's time is up."""


@dataclass
class Context:
    """About the graph that a pass is working on."""

    original: Graph  # As it was before any pass, which is what `costs` describes.
    keep: frozenset[str]  # These must stay, with their names and their outputs.
    feeds: frozenset[str] = frozenset()  # Their values come from the caller, whatever their ops would give.
    costs: CostModel | None = None
    function: str = ""  # The name of the function whose body it is, or "" for the main graph.
    deadline: float | None = None  # On the clock of time.monotonic.
    notes: list[str] = field(default_factory=list)  # Append a line to have it shown with the pass's result.

    def check_deadline(self) -> None:
        """A slow pass should call this now and then."""
        if self.deadline is not None and time.monotonic() >= self.deadline:
            raise DeadlineExceeded("the deadline has passed")

    @functools.cached_property
    def facts(self) -> Facts:
        """For a graph of TensorFlow's: which nodes are pure, and the values of constants."""
        return Facts(Signatures(self.original), self.keep, self.feeds)


class Feedback(NamedTuple):
    """What a measurement of the optimized graph showed."""

    graph: Graph
    before_ns: float
    after_ns: float
    costs: CostModel | None  # Of the optimized graph, if it was measured node by node.
    changed: bool  # Whether this pass had a part in it.
    dropped: bool  # Whether it will be left out for this graph from now on.


class Pass:
    """An optimizer makes one instance, with the pass's parameters as keywords, and keeps it."""

    def run(self, graph: Graph, context: Context) -> Graph | None:
        """Edit the graph, which is a copy, or return another. Its nodes come producers first."""
        raise NotImplementedError

    def feedback(self, feedback: Feedback) -> None:
        """Hears of each measurement."""
