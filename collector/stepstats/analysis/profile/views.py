"""A view: one of the trees, totalled, filtered and sorted, and its form as JSON or as tfprof's messages."""

import functools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stepstats.analysis.profile.figures import COLUMN, Figures, no_figures
from stepstats.analysis.profile.model import Measurements, Node
from stepstats.analysis.profile.nodes import NONE
from stepstats.analysis.profile.options import ANYTHING, FIGURES, Options, matcher
from stepstats.analysis.profile.peaks import Peak, Peaks
from stepstats.analysis.profile.trees import TREES, Layout, Tree, lay_out
from stepstats.displayed import Displayed
from stepstats.formats.tensorflow.profile_proto import shape_as_message
from stepstats.protos import GraphNodeProto, MultiGraphNodeProto
from stepstats.trace.table import Array

# The scope and graph views apply these minimums to a node's own figure, and the others to its total.
_OWN_MINIMUMS = "params", "float_ops", "occurrence"

# Parsers refuse deep nesting, so there is a last level. Whatever is deeper is listed on that level, in depth-first
# order, and its `depth` in the JSON still says where it belongs.
MAX_JSON_LEVELS, MAX_MESSAGE_LEVELS = 200, 90

_TFPROF = Figures._fields[: COLUMN["definition_count"] + 1]
_OURS = "host_ns", "gpu_ns", "transfer_ns", "executed_flops", "trainable_parameters"  # Where the profile has any.
_UNMEASURED = {"host_ns": "unmeasured_on_host", "gpu_ns": "unmeasured_on_gpu", "transfer_ns": "unmeasured_on_gpu"}
_CHUNK_ROWS = 2048


class View(Displayed):
    """Its entries are in depth-first order, with the root first. The arrays have a row for each."""

    def __init__(self, profile: Measurements, kind: str, options: Options) -> None:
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
        """Yield the view's JSON in pieces, which you can join or write out."""
        return _json_pieces(self)

    def to_proto(self) -> Any:
        """A GraphNodeProto, or a MultiGraphNodeProto for the op and code views."""
        return _to_message(self)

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
    def nodes(self) -> list[Node]:
        """The entry's own nodes, sorted by name. A scope that is only a part of other names has none."""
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


def _json_pieces(view: View) -> Iterator[str]:
    """The op view's types are all on one level, since they are a list in all but name."""
    has_any = view.profile.figures.max(axis=0) > 0
    figures = [*_TFPROF, *(name for name in _OURS if has_any[COLUMN[name]])]
    keys = [*figures, *(f"total_{name}" for name in figures)]
    template = '{"name":%s,"depth":%d,' + "".join(f'"{key}":%s,' for key in keys) + '%s,"children":['
    levels = np.append(np.minimum(view.depths, 1 if view.kind == "op" else MAX_JSON_LEVELS), 0)
    closings = levels[:-1] - levels[1:] + 1
    details = _details(view)
    for start in range(0, len(view), _CHUNK_ROWS):
        rows = slice(start, start + _CHUNK_ROWS)
        columns = [_column(table[rows], name) for table in (view.own, view.total) for name in figures]
        names, depths = map(json.dumps, view.names[rows]), view.depths[rows].tolist()
        values = zip(names, depths, *columns, details, strict=False)
        ends = ["]}" * count + "," if count else "" for count in closings[rows].tolist()]
        if start + _CHUNK_ROWS >= len(view):
            ends[-1] = ends[-1].removesuffix(",")
        piece = "".join([template % each + end for each, end in zip(values, ends, strict=True)])
        if not start and len(launches := view.profile.launches) > 1:
            piece = f'{{"launches":{json.dumps(launches, default=vars)},{piece[1:]}'
        if not start and view.kind == "code" and (lines := view.profile.lines):
            piece = f'{{"lines":{json.dumps(lines, default=vars)},{piece[1:]}'
        yield piece


def _column(table: Any, name: str) -> list[Any]:
    """A time that was not measured is null."""
    values = table[:, COLUMN[name]]
    if name in _UNMEASURED:
        is_known = (values > 0) | (table[:, COLUMN[_UNMEASURED[name]]] == 0)
        values = np.where(is_known, values.astype(object), "null")
    result: list[Any] = values.tolist()
    return result


def _details(view: View) -> Iterator[str]:
    (numbers, starts, ends), profile = view.members, view.profile
    for start, end in zip(starts, ends, strict=True):
        if view.is_grouped:
            yield f'"nodes":{json.dumps(sorted(profile.nodes.names[each] for each in numbers[start:end]))}'
        elif start == end:
            yield '"op":null,"devices":[]'
        else:
            number = numbers[start]
            yield f'"op":{json.dumps(profile.nodes.ops[number])},"devices":{json.dumps(profile.devices[number])}'


def _to_message(view: View) -> GraphNodeProto | MultiGraphNodeProto:
    root = MultiGraphNodeProto() if view.is_grouped else GraphNodeProto()
    above: list[Any] = []
    for entry in view:
        del above[min(entry.depth, MAX_MESSAGE_LEVELS) :]
        message = above[-1].children.add() if above else root
        above.append(message)
        _set_figures(message, entry.name, entry.own, entry.total)
        for node in entry.nodes:
            if isinstance(message, MultiGraphNodeProto):
                _describe(member := message.graph_nodes.add(), node)
                _set_figures(member, node.name, node.figures, node.figures)
            else:
                _describe(message, node)
    return root


def _set_figures(message: Any, name: str, own: Figures, total: Figures) -> None:
    message.name, fields = name, message.DESCRIPTOR.fields_by_name
    for prefix, figures in (("", own), ("total_", total)):
        for figure, value in zip(_TFPROF, figures, strict=False):
            if value and prefix + figure in fields:
                setattr(message, prefix + figure, value)


def _describe(message: GraphNodeProto, node: Node) -> None:
    message.devices.extend(node.devices)
    for slot, shape in node.input_shapes.items():
        message.input_shapes[slot].CopyFrom(shape_as_message(shape))
