"""A view as JSON, or as tfprof's messages.

Parsers refuse deep nesting, so there is a last level. Whatever is deeper is listed on that level, in depth-first
order, and its `depth` in the JSON still says where it belongs.
"""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from stepstats.analysis.profile.figures import COLUMN, Figures
from stepstats.analysis.profile.views import View
from stepstats.formats.tensorflow.profile_proto import shape_as_message
from stepstats.protos import GraphNodeProto, MultiGraphNodeProto

if TYPE_CHECKING:
    from stepstats.analysis.profile.model import Node

MAX_JSON_LEVELS, MAX_MESSAGE_LEVELS = 200, 90

_TFPROF = Figures._fields[: COLUMN["definition_count"] + 1]
_OURS = "host_ns", "gpu_ns", "transfer_ns", "executed_flops", "trainable_parameters"  # Where the profile has any.
_UNMEASURED = {"host_ns": "unmeasured_on_host", "gpu_ns": "unmeasured_on_gpu", "transfer_ns": "unmeasured_on_gpu"}
_CHUNK_ROWS = 2048


def json_pieces(view: View) -> Iterator[str]:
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
        yield "".join([template % each + end for each, end in zip(values, ends, strict=True)])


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


def to_message(view: View) -> GraphNodeProto | MultiGraphNodeProto:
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


def _describe(message: GraphNodeProto, node: "Node") -> None:
    message.devices.extend(node.devices)
    for slot, shape in node.input_shapes.items():
        message.input_shapes[slot].CopyFrom(shape_as_message(shape))
