"""Notices when the processes of one input ran unlike models, since their figures then mean little together."""

from dataclasses import dataclass, field
from typing import NamedTuple

from stepstats.trace.model import Names, Trace

_LEAST_SHARED_NAMES = 0.5
_MOST_MODELS = 4


class Model(NamedTuple):
    """What a process has shown of its model."""

    rank: int = 0
    name: str = ""
    parameters: int = 0

    def seen_in(self, batch: Trace) -> "Model":
        names, counts = batch.bodies("model"), batch.bodies("parameters")
        parameters = sum(counts[-1].values()) if counts else self.parameters
        return Model(batch.process.rank, names[-1] if names else self.name, parameters)

    def __str__(self) -> str:
        return f"{self.name} with {self.parameters:,} parameters" if self.parameters else self.name


@dataclass
class Models:
    """One example of each model so far, with the names of its nodes."""

    _examples: list[tuple[Model, frozenset[str]]] = field(default_factory=list)

    def add(self, model: Model, names: Names) -> None:
        self._add(model, frozenset(node.name for node in names.nodes[1:]))

    def merge(self, other: "Models") -> None:
        for example in other._examples:
            self._add(*example)

    def remarks(self) -> list[str]:
        if len(self._examples) < 2:
            return []
        described = (str(model) if model.name else f"one with the node {min(nodes)}" for model, nodes in self._examples)
        return [f"the input holds unlike models, and their figures are mixed: {'; '.join(described)}"]

    def _add(self, model: Model, nodes: frozenset[str]) -> None:
        is_new = (model.name or nodes) and all(_are_unlike(model, nodes, *each) for each in self._examples)
        if is_new and len(self._examples) < _MOST_MODELS:
            self._examples.append((model, nodes))


def _are_unlike(model: Model, nodes: frozenset[str], other: Model, other_nodes: frozenset[str]) -> bool:
    if model.name and other.name and model.name != other.name:
        return True
    if model.rank != other.rank:  # Each rank may have a shard or a stage of its own.
        return False
    if model.parameters and other.parameters:
        return model.parameters != other.parameters
    if model.name and other.name:
        return False
    return len(nodes & other_nodes) < _LEAST_SHARED_NAMES * min(len(nodes), len(other_nodes))
