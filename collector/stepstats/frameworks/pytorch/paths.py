"""The path of each chain of module calls, and the node of each mark. Both are kept from step to step."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from stepstats.formats.runlog.journal import Journal
from stepstats.frameworks.pytorch.modules import CalledModules, Models, ModuleIndex
from stepstats.frameworks.pytorch.places import Chain, Place
from stepstats.trace.model import NO_NODE, NodeInfo, Phase
from stepstats.trace.naming import ANY
from stepstats.trace.ops.names import join
from stepstats.trace.table import Array

_MAX_MODULES = 1 << 17  # A program can make new ones in every step.


class Paths:
    def __init__(self, models: Models, journal: Journal) -> None:
        self.modules = CalledModules()
        self.by_pattern: dict[object, Array] = {}  # The nodes of whole steps' marks.
        self._models, self._journal = models, journal
        self._paths: dict[Chain, str] = {}
        self._nodes: dict[Place, int] = {}

    def forget_if_full(self) -> None:
        """Call this only while no marks are waiting."""
        if len(self.modules) > _MAX_MODULES:
            self.modules = CalledModules()
            self._forget()

    def of(self, chain: Chain) -> str:
        return self._paths[chain]

    def called(self) -> Iterable[str]:
        return self._paths.values()

    def outermost(self, places: Iterable[Place]) -> list[Any]:
        return self.modules.alive(place.chain[0] for place in places if place.chain and place.phase is Phase.FORWARD)

    def index(self, places: Iterable[Place], also: Iterable[Any] = ()) -> ModuleIndex:
        """Goes through the models afresh, and gives each of these places its path."""
        places = dict.fromkeys(places)
        index = self._models.index((*self.outermost(places), *also))
        paths = {place.chain: index.path_of(place.chain, self.modules) for place in places if place.chain}
        if any(self._paths.get(chain, path) != path for chain, path in paths.items()):
            self._forget()
        self._paths |= paths
        return index

    def nodes(self, places: Sequence[Place]) -> Array:
        if new := [place for place in dict.fromkeys(places) if place not in self._nodes]:
            if any(place.chain and place.chain not in self._paths for place in new):
                self.index(places)
            self._nodes |= {place: self._node(place) for place in dict.fromkeys(places) if place not in self._nodes}
        return np.fromiter(map(self._nodes.__getitem__, places), np.int64, len(places))

    def _node(self, place: Place) -> int:
        if not place.chain:
            return NO_NODE
        path = self._paths[place.chain]
        name = join(join(place.scope, path), ANY)
        return self._journal.node_id(NodeInfo(name, within=place.within, phase=place.phase, modules=(path,)))

    def _forget(self) -> None:
        self.by_pattern.clear()
        self._paths.clear()
        self._nodes.clear()
