"""A view: one of the trees, totalled, filtered and sorted."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from stepstats.analysis.profile.figures import COLUMN, Figures, no_figures
from stepstats.analysis.profile.nodes import NONE
from stepstats.analysis.profile.options import ANYTHING, FIGURES, Options, matcher
from stepstats.analysis.profile.peaks import Peak, Peaks
from stepstats.analysis.profile.trees import TREES, Layout, Tree, lay_out
from stepstats.trace.table import Array

if TYPE_CHECKING:
    from stepstats.analysis.profile.model import Node, Profile

_OWN_MINIMUMS = "params", "float_ops", "occurrence"  # In the scope and graph views. The others go by totals.


class View:
    """Its entries are in depth-first order, with the root first. The arrays have a row for each."""

    def __init__(self, profile: "Profile", kind: str, options: Options) -> None:
        if kind not in TREES:
            raise ValueError(f"the view is {kind!r}, not one of {', '.join(TREES)}")
        self.profile, self.kind, self.options = profile, kind, options
        self.is_grouped = kind in ("op", "code")  # An entry stands for several nodes.

        tree = TREES[kind](profile.nodes, profile.has_type(options.account_type_regexes))
        own = self._own_figures(tree)
        if kind == "op":
            chain = np.append(0, np.lexsort([key[1:] for key in self._keys(tree.names, own, own)[::-1]]) + 1)
            tree.parents[chain[1:]] = chain[:-1]
        layout = lay_out(tree.parents)
        total = no_figures(len(own))
        _add_up(own, layout, total)

        parents = self._shown_parents(tree, layout, own, total)
        if options.account_displayed_op_only and kind != "code":
            layout = lay_out(parents)
            own[0, COLUMN["definition_count"]] = 1
            _add_up(own, layout, total)
        place_of = np.full(len(own) + 1, NONE)  # In the tree that was totalled.
        place_of[layout.order] = np.arange(len(layout.order))

        shown = lay_out(parents, *self._keys(tree.names, own, total), place_of[:-1])
        self.names = [tree.names[entry] for entry in shown.order.tolist()]
        self.depths, self.ends = shown.depths, shown.ends
        for table in (own, total):
            for column in _used(table):
                table[: len(shown.order), column] = table[shown.order, column]
        self.own, self.total = own[: len(shown.order)], total[: len(shown.order)]
        self._node_places, self._places = place_of[tree.entry_of], place_of[shown.order]
        self._place_ends = layout.ends[self._places]

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator["Entry"]:
        return map(self.entry, range(len(self)))

    def __getitem__(self, name: str) -> "Entry":
        """The first entry of that name. Only the code view repeats names."""
        return self.entry(self._rows[name])

    def __contains__(self, name: str) -> bool:
        return name in self._rows

    @property
    def root(self) -> "Entry":
        return self.entry(0)

    def entry(self, row: int) -> "Entry":
        return Entry(self.names[row], self, row)

    def to_json(self) -> Iterator[str]:
        """In pieces, to be joined or written out."""
        from stepstats.analysis.profile.encoding import json_pieces

        return json_pieces(self)

    def to_proto(self) -> Any:
        """A GraphNodeProto, or a MultiGraphNodeProto for the op and code views."""
        from stepstats.analysis.profile.encoding import to_message

        return to_message(self)

    @functools.cached_property
    def members(self) -> tuple[list[int], list[int], list[int]]:
        """Nodes' numbers, and for each entry where its own begin and end among them."""
        order = np.argsort(self._node_places, kind="stable")
        starts, ends = np.searchsorted(self._node_places[order], (self._places, self._places + 1))
        return order.tolist(), starts.tolist(), ends.tolist()

    def peak(self, row: int) -> Peak | None:
        """With what is below the entry, except where that is only what came before or after it: graph and op."""
        is_nested = self.kind in ("scope", "code") or row == 0
        return self._peaks.of(self._places[row], self._place_ends[row] if is_nested else self._places[row] + 1)

    @functools.cached_property
    def _peaks(self) -> Peaks:
        return Peaks(self.profile.histories, self._node_places)

    @functools.cached_property
    def _rows(self) -> dict[str, int]:
        return {name: row for row, name in reversed(list(enumerate(self.names)))}

    def _own_figures(self, tree: Tree) -> Array:
        figures, is_counted = self.profile.figures, tree.entry_of != NONE
        own = no_figures(len(tree.names))
        for column in _used(figures):
            np.add.at(own[:, column], tree.entry_of[is_counted], figures[:-1, column][is_counted])
        if self.kind == "scope":
            own[1:, COLUMN["definition_count"]] = 1
        if self.kind != "code" and ANYTHING[0] in self.options.account_type_regexes:
            own[0] = figures[-1]
        return own

    def _keys(self, names: Sequence[str], own: Array, total: Array) -> list[Array]:
        order_by = self.options.order_by
        if order_by == "name":
            return [_ranks(names)]
        if order_by == "cost":
            return [-total[:, COLUMN[name]] for name in ("gpu_ns", "host_ns", "exec_micros", "parameters")]
        if order_by == "occurrence" and self.is_grouped:
            return [-own[:, COLUMN["definition_count"]]]
        return [-total[:, COLUMN[FIGURES[order_by]]]]

    def _is_large_enough(self, own: Array, total: Array) -> Array:
        passes = np.ones(len(own), bool)
        for name, figure in FIGURES.items():
            values = (own if name in _OWN_MINIMUMS and not self.is_grouped else total)[:, COLUMN[figure]]
            if name == "occurrence" and self.is_grouped:
                values = own[:, COLUMN["definition_count"]]
            if (minimum := getattr(self.options, f"min_{name}")) and (name, self.kind) != ("occurrence", "code"):
                passes &= values >= min(minimum, np.iinfo(np.int64).max)
        return passes

    def _shown_parents(self, tree: Tree, layout: Layout, own: Array, total: Array) -> Array:
        """For each entry that is shown, the nearest above it that is. NONE for the others."""
        options = self.options
        starts, shows, hides, trims = (
            _matches(tree.names, getattr(options, f"{role}_name_regexes")) for role in ("start", "show", "hide", "trim")
        )
        if self.kind == "op" and not options.start_name_regexes:
            starts[:] = True
        is_shown = shows & ~hides & self._is_large_enough(own, total) & ~(trims & self.is_grouped)
        # The root is at depth 1 for tfprof, but the op view counts from 0 at its first type.
        deepest = len(own) if options.max_depth is None else options.max_depth + (1 if self.kind == "op" else -1)
        if trims[0] and self.kind != "op":
            deepest = 0

        parents, shown_parents = tree.parents.tolist(), [NONE] * len(own)
        levels, nearest = [0] * len(own), [0] * len(own)  # Levels count from where the display starts.
        starts_at, shows_at, trims_at, order, ends = (
            each.tolist() for each in (starts, is_shown, trims, layout.order, layout.ends)
        )
        place = 1
        while place < len(order):
            entry = order[place]
            parent, following = parents[entry], place + 1
            if levels[parent] or starts_at[entry]:
                levels[entry], nearest[entry] = levels[parent] + 1, nearest[parent]
                if levels[entry] <= deepest and shows_at[entry]:
                    shown_parents[entry], nearest[entry] = nearest[parent], entry
                if levels[entry] >= deepest or trims_at[entry]:
                    following = ends[place]
            place = following
        return np.array(shown_parents)


@dataclass(frozen=True)
class Entry:
    name: str
    _view: View = field(repr=False)
    _row: int = field(repr=False)

    @property
    def depth(self) -> int:
        return int(self._view.depths[self._row])

    @property
    def own(self) -> Figures:
        return Figures._make(self._view.own[self._row].tolist())

    @property
    def total(self) -> Figures:
        """With all that is below it, shown or not. In the op view, that is every later type."""
        return Figures._make(self._view.total[self._row].tolist())

    @property
    def peak(self) -> Peak | None:
        """The most memory that its nodes held at once, or None if none is recorded."""
        return self._view.peak(self._row)

    @property
    def children(self) -> list["Entry"]:
        view, row, found = self._view, self._row + 1, []
        while row < view.ends[self._row]:
            found.append(view.entry(row))
            row = int(view.ends[row])
        return found

    @property
    def nodes(self) -> list["Node"]:
        """Its own, by name. A scope that is only a part of other names has none."""
        (numbers, starts, ends), profile = self._view.members, self._view.profile
        return sorted(map(profile.node, numbers[starts[self._row] : ends[self._row]]), key=lambda node: node.name)


def _used(figures: Array) -> Array:
    return np.flatnonzero(figures.any(axis=0))


def _add_up(own: Array, layout: Layout, total: Array) -> None:
    for column in _used(own):
        sums = np.append(0, np.cumsum(own[layout.order, column]))
        total[layout.order, column] = sums[layout.ends] - sums[:-1]


def _matches(names: Sequence[str], patterns: Sequence[str]) -> Array:
    if ANYTHING[0] in patterns or not patterns:
        return np.full(len(names), bool(patterns))
    return np.fromiter(map(matcher(patterns), names), bool, len(names))


def _ranks(names: Sequence[str]) -> Array:
    ranks = {name: rank for rank, name in enumerate(sorted(set(names)))}
    return np.fromiter(map(ranks.__getitem__, names), np.int64, len(names))
