"""What is known of each node apart from its runs: from the graph, the op log, and the names in the traces."""

import functools
import math
import re
from collections.abc import Mapping

import numpy as np

from stepstats.analysis.totals.distributions import grown
from stepstats.formats.tensorflow.op_graph import TRAINABLE
from stepstats.formats.tensorflow.profile_proto import shape_as_list
from stepstats.formats.tensorflow.step_stats_records import possible_owners
from stepstats.formats.tensorflow.step_stats_writer import DEFAULT_OP
from stepstats.protos import AttrValue, CodeDef, GraphDef, NodeDef, OpLogProto
from stepstats.trace.model import PARAMETER_OP, CodeLine, Graph, Names, NodeInfo, Phase, Trace
from stepstats.trace.table import Array, Table, stacked

NONE = -1
IN_NO_NODE = "(in no node)"
Shape = tuple[int, ...]  # (1,) for a scalar, and empty if the rank is unknown.

_NOT_A_NODE = re.compile(r"(?:_SOURCE|RecvTensor)(?::|$)|.*MEMCPY")
_KERNEL_OWNER = re.compile(r"(.+?)(?:(?<!:):(?!:)(\w*).*|#.*|@@.*)?", re.DOTALL)
_SIGNATURE = re.compile(r"(?<=\w)[<(].*", re.DOTALL)
_PORT = re.compile(r"(.*):(\d{1,9})", re.DOTALL)
_RECEIVE = re.compile(r"/_\d+$")
_GRADIENT = re.compile(r"(?:^|/)(?:gradients(?:_\d+)?|gradient_tape)/")
_UPDATE = re.compile(r"(?:Resource)?(?:Sparse)?Apply[A-Z]")
_PHASES = {phase.name.lower(): phase for phase in Phase}
_NO_INFO = NodeInfo("")


class Nodes:
    """One for each name. They are numbered as tfprof does it: in the graph's order, and then as they are found."""

    def __init__(self, graph: bytes, op_log: bytes) -> None:
        self.names: list[str] = []
        self.ops: list[str] = []
        self.numbers: dict[str, int] = {}
        self.infos: list[NodeInfo] = []
        self.unowned: list[int] = []
        self.has_inferred_phases = False
        self._origins: dict[
            int, tuple[Names, int]
        ] = {}  # A trace's names and the id there, unless a graph says it all.
        self._stacks: dict[bytes, tuple[CodeLine, ...]] = {}
        self._partitioned: list[Graph] = []
        self._outputs: list[Table] = []  # These are from each node's first execution that had outputs.
        self._has_outputs: Array = np.empty(0, bool)
        self._graph = GraphDef.FromString(graph)
        self._places: list[int] = []  # The index of each node in the graph.
        for place, node in enumerate(self._graph.node):
            if node.name not in self.numbers:
                self._add(node.name, node.op)
                self._places.append(place)
        self.declared = len(self.names)
        self.log = OpLogProto.FromString(op_log)

    def __len__(self) -> int:
        return len(self.names)

    def add_recorded(self, trace: Trace, node: int) -> int:
        """The number of one of a trace's nodes, or NONE for the executor's own work."""
        info = trace.names.nodes[node]
        number = self.numbers.get(info.name, NONE)
        if number == NONE and info.device:
            if (number := self.owner(info.name)) < self.declared and number != NONE:
                return number
            if _NOT_A_NODE.match(info.name):
                return NONE
            number = self._add_undeclared(info.name, info.op)
        elif number == NONE:
            number = self._add(info.name, info.op or DEFAULT_OP)
        # A learned name has lost its inputs, which the same node has in a step where it was observed.
        if self.infos[number] is _NO_INFO or (info.inputs and not self.infos[number].inputs):
            self.infos[number] = info
            if number >= self.declared or not info.device:
                self._origins[number] = trace.names, node
        return number

    def owner(self, record_name: str) -> int:
        """The node that a tracer's record belongs to, or NONE."""
        for name in possible_owners(record_name):
            if name in self.numbers:
                return self.numbers[name]
        return NONE

    def add_kernel_owner(self, record_name: str) -> int:
        """The same, but a kernel of an unknown node makes that node."""
        if (number := self.owner(record_name)) != NONE:
            return number
        if (parts := _KERNEL_OWNER.fullmatch(record_name)) is None:
            return self.add_unowned("(unnamed kernel)")
        return self._add_undeclared(parts[1], parts[2] or "")

    def add_unowned(self, kernel: str) -> int:
        """Kernels and transfers that are in no node are nodes themselves, in a scope of their own."""
        op = _SIGNATURE.sub("", kernel.removeprefix("void ").replace("(anonymous namespace)::", "")) or kernel
        if (name := f"{IN_NO_NODE}/{op.replace('/', '|')}") not in self.numbers:
            self.unowned.append(self._add(name, op))
        return self.numbers[name]

    def _add_undeclared(self, name: str, op: str) -> int:
        """Beside a graph, such a node is a type of its own, as in tfprof."""
        return self._add(name, name if self.declared or not op else op)

    def _add(self, name: str, op: str) -> int:
        self.numbers[name] = len(self.names)
        self.names.append(name)
        self.ops.append(op)
        self.infos.append(_NO_INFO)
        return len(self.names) - 1

    def finish_batch(self, trace: Trace, number_of: Array) -> None:
        """Keeps what is needed of it later. `number_of` has our numbers by its ids."""
        for cached in ("_logged", "phases", "is_op"):
            vars(self).pop(cached, None)
        self._partitioned += trace.graphs
        self._has_outputs = grown(self._has_outputs, len(self))
        is_new = np.array([number in self._origins for number in number_of.tolist()])
        is_new[is_new] = ~self._has_outputs[number_of[is_new]]
        spans = trace.outputs["span"]
        if is_new.any() and len(rows := np.flatnonzero(is_new[trace.spans["node"][spans]])):
            numbers, first = number_of[trace.spans["node"][spans[rows]]], np.full(len(self), len(trace.spans))
            np.minimum.at(first, numbers, spans[rows])
            is_first = spans[rows] == first[numbers]
            columns = {name: trace.outputs[name][rows[is_first]] for name in ("slot", "rank", "dims")}
            self._outputs.append(Table(columns | {"node": numbers[is_first]}))
            self._has_outputs[numbers] = True

    @functools.cached_property
    def is_op(self) -> Array:
        """Whether each node is an op. The last entry is for NONE."""
        return np.array([*(info.is_op for info in self.infos), False])

    # What follows is for when all nodes have been added.

    @property
    def is_graph_unrelated(self) -> bool:
        return bool(self._origins) and all(info is _NO_INFO for info in self.infos[: self.declared])

    @property
    def is_log_unrelated(self) -> bool:
        return not self._logged

    def definition(self, number: int) -> NodeDef | None:
        if number < self.declared:
            return self._graph.node[self._places[number]]
        return self._in_partitions.get(self.names[number])

    def attrs(self, number: int) -> Mapping[str, AttrValue]:
        definition = self.definition(number)
        return {} if definition is None else definition.attr

    def logged_types(self, number: int) -> set[str]:
        info, entries = self.infos[number], self._logged.get(number, ())
        types = {each for entry in entries for each in self.log.log_entries[entry].types}
        if info.phase:
            types.add(Phase(info.phase).name.lower())
        if info.op == PARAMETER_OP and not info.device:
            types.add(TRAINABLE)
        return types

    def inputs(self, number: int) -> list[tuple[int, int]]:
        """Return the producer, or NONE, and the port of each input. Control inputs count, with port 0."""
        if number < self.declared:
            return list(map(self._port, self._graph.node[self._places[number]].input))
        return list(map(self._port, self.infos[number].inputs)) if self._is_self_described(number) else []

    def shape(self, number: int) -> Shape:
        """The one that parameters are counted from."""
        if "shape" in (attrs := self.attrs(number)):
            return shape_as_list(attrs["shape"].shape) if attrs["shape"].HasField("shape") else ()
        return self.output_shapes(number).get(0, ()) if self.ops[number] == PARAMETER_OP else ()

    def output_shapes(self, number: int) -> dict[int, Shape]:
        if "_output_shapes" in (attrs := self.attrs(number)):
            return dict(enumerate(map(shape_as_list, attrs["_output_shapes"].list.shape)))
        if not self._is_self_described(number) or not self._outputs:
            return {}
        outputs, starts = self._first_outputs
        own = range(starts[number], starts[number + 1])
        ranks = {row: int(outputs["rank"][row]) for row in own}
        return {
            int(outputs["slot"][row]): tuple(outputs["dims"][row, : max(rank, 0)].tolist()) if rank else (1,)
            for row, rank in ranks.items()
        }

    def input_shapes(self, number: int) -> dict[int, Shape]:
        if self._is_self_described(number):
            names, node = self._origins[number]
            if operands := names.operands.get(node):
                return {slot: operand.shape or (1,) for slot, operand in enumerate(operands)}
        return {
            slot: () if producer == NONE else self.output_shapes(producer).get(port, ())
            for slot, (producer, port) in enumerate(self.inputs(number))
        }

    def logged_stack(self, number: int) -> CodeDef | None:
        stacks = (self.log.log_entries[entry].code_def for entry in self._logged.get(number, ()))
        return next((stack for stack in stacks if stack.traces), None)

    def call_stack(self, number: int) -> tuple[CodeLine, ...]:
        """Outermost call first."""
        if (stack := self.logged_stack(number)) is not None:
            key, text = stack.SerializeToString(), self._strings.get
            if key not in self._stacks:
                self._stacks[key] = tuple(
                    CodeLine(text(at.file_id, ""), at.lineno, text(at.function_id, ""), at.func_start_line)
                    for at in stack.traces
                )
            return self._stacks[key]
        if number not in self._origins:
            return ()
        return self._origins[number][0].stacks.get(self.infos[number].stack, ())

    @functools.cached_property
    def logged_flops(self) -> Array:
        """Each node's FLOPs in one execution according to the op log, or 0."""
        flops = np.zeros(len(self), np.int64)
        for number, entries in self._logged.items():
            flops[number] = next(filter(None, (self.log.log_entries[at].float_ops for at in reversed(entries))), 0)
        return flops

    @functools.cached_property
    def parameters(self) -> tuple[Array, Array]:
        """All of each node's, and those that are trainable."""
        counts, is_trainable = np.zeros(len(self), np.int64), np.zeros(len(self), bool)
        for number, op in enumerate(self.ops):
            if (op == PARAMETER_OP or "shape" in self.attrs(number)) and min(
                shape := self.shape(number), default=-1
            ) >= 0:
                counts[number] = count if (count := math.prod(shape)) < 1 << 63 else 0
                is_trainable[number] = TRAINABLE in self.logged_types(number)
        return counts, np.where(is_trainable, counts, 0)

    @functools.cached_property
    def phases(self) -> Array:
        """TensorFlow records none, so a graph that has gradients is divided by its names and types."""
        phases = np.array([info.phase for info in self.infos], np.uint8)
        foreign = [number for number, info in enumerate(self.infos) if info.device or number < self.declared]
        names, ops = self.names, self.ops
        if backward := [
            number for number in foreign if "gradient" in names[number] and _GRADIENT.search(names[number])
        ]:
            phases[foreign], self.has_inferred_phases = Phase.FORWARD, True
            phases[backward] = Phase.BACKWARD
            phases[[number for number in foreign if _UPDATE.match(ops[number])]] = Phase.OPTIMIZER
        for number in self._logged:
            for name in self.logged_types(number) & _PHASES.keys():
                phases[number] = _PHASES[name]
        return phases

    def _is_self_described(self, number: int) -> bool:
        """Beside a graph, tfprof takes no edge or shape from another executor's records."""
        return number in self._origins and not (self.declared and self.infos[number].device)

    def _port(self, reference: str) -> tuple[int, int]:
        name, port = reference.removeprefix("^"), 0
        if name not in self.numbers and (parts := _PORT.fullmatch(name)):
            name, port = parts[1], int(parts[2])
        if name not in self.numbers:  # A tensor from another device is received as "producer/_7".
            name = _RECEIVE.sub("", name)
        return self.numbers.get(name, NONE), port

    @functools.cached_property
    def _strings(self) -> dict[int, str]:
        return dict(self.log.id_to_string)

    @functools.cached_property
    def _logged(self) -> dict[int, list[int]]:
        """Each node's entries in the op log."""
        entries: dict[int, list[int]] = {}
        for place, entry in enumerate(self.log.log_entries):
            if entry.name in self.numbers:
                entries.setdefault(self.numbers[entry.name], []).append(place)
        return entries

    @functools.cached_property
    def _in_partitions(self) -> dict[str, NodeDef]:
        graphs = [] if self.declared else self._partitioned
        return {
            node.name: node for graph in graphs for part in graph.partitions for node in GraphDef.FromString(part).node
        }

    @functools.cached_property
    def _first_outputs(self) -> tuple[Table, Array]:
        """The outputs sorted by node, and the row at which each node's outputs begin."""
        outputs = stacked(self._outputs)
        outputs = outputs.take(np.argsort(outputs["node"], kind="stable"))
        return outputs, np.searchsorted(outputs["node"], np.arange(len(self) + 1))
