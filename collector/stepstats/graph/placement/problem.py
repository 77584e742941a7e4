"""A graph and its costs as plain lists, on which placements are tried."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from math import prod

from stepstats.analysis.costs.node_cost import NodeCost, OutputCost
from stepstats.graph.model import Graph
from stepstats.graph.node import Node
from stepstats.graph.partition.signatures import Signatures
from stepstats.trace.dtypes import DTYPES
from stepstats.trace.model import SOURCE_OPS

NO_TENSOR = -1

_CONTROL = -1
_ITEM_BYTES = dict(DTYPES.values())
_VARIABLES = frozenset({"Variable", "VariableV2", "VarHandleOp"})
_RESIDENT_OPS = _VARIABLES | {"Const", "Placeholder", "_Arg", *SOURCE_OPS}  # Their outputs outlive the step.
_FED = re.compile(r"_arg_(.+)_0_\d+")  # What a session runs in the place of a placeholder.


@dataclass
class Problem:
    """Nodes are numbered with producers first, and so are tensors. A control edge is a tensor of no size."""

    names: list[str] = field(default_factory=list)
    times: list[float] = field(default_factory=list)  # In a whole step, and never 0, which keeps events in order.
    resident: list[int] = field(default_factory=list)  # Bytes that it holds throughout.
    temporary: list[int] = field(default_factory=list)  # And while it runs.
    reads: list[list[int]] = field(default_factory=list)  # Each tensor once.
    writes: list[list[int]] = field(default_factory=list)
    # The following lists have one entry for each tensor.
    producers: list[int] = field(default_factory=list)
    consumers: list[list[int]] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    own_sizes: list[int] = field(default_factory=list)  # 0 if it is resident, or lies in another's memory,
    bases: list[int] = field(default_factory=list)  # and which tensor's that is.
    repeats: list[float] = field(default_factory=list)  # How often a step makes it.
    unknown_sizes: set[int] = field(default_factory=set)

    def add_node(self, name: str, time: float, reads: list[int], resident: int = 0, temporary: int = 0) -> int:
        node = len(self.names)
        self.names.append(name)
        self.times.append(max(time, 1.0))
        self.resident.append(resident)
        self.temporary.append(temporary)
        self.reads.append(reads)
        self.writes.append([])
        for tensor in reads:
            self.consumers[tensor].append(node)
        return node

    def add_tensor(self, producer: int, size: int, own_size: int, base: int = NO_TENSOR, repeats: float = 1) -> int:
        tensor = len(self.producers)
        self.producers.append(producer)
        self.consumers.append([])
        self.sizes.append(size)
        self.own_sizes.append(own_size)
        self.bases.append(base)
        self.repeats.append(repeats)
        self.writes[producer].append(tensor)
        return tensor


def to_problem(graph: Graph, costs: Mapping[str, NodeCost], signatures: Signatures) -> Problem:
    """Build the problem for the nodes that the step ran: those with a cost, and whatever they wait for."""
    fed = {match[1]: cost for name, cost in costs.items() if name[:1] == "_" and (match := _FED.fullmatch(name))}
    costs = {**fed, **costs} if fed else costs
    order = graph.topological_order()
    if not all(node.name in costs for node in order):
        running = graph.ancestors((name for name in costs if name in graph), stop_at=fed)
        order = [node for node in order if node.name in running]

    problem = Problem()
    tensors: dict[tuple[str, int], int] = {}
    allocations: list[int] = []  # By tensor.
    unrecorded: defaultdict[str, list[int]] = defaultdict(list)  # Ports that are used, but have no record.
    for node in order:
        for name, port in node.inputs:
            if name not in costs or port not in costs[name].outputs:
                unrecorded[name].append(port)
        for name in node.controls:
            unrecorded[name].append(_CONTROL)

    for node in order:
        name, cost = node.name, costs.get(node.name)
        ports = (*node.inputs, *((each, _CONTROL) for each in node.controls)) if node.controls else node.inputs
        # What is missing is a loop's back edge.
        reads = list({tensors[port] for port in ports if port in tensors})
        outputs: Mapping[int, OutputCost] = {}
        time = resident = temporary = 0
        repeats = 1.0
        if cost is not None:
            timing, outputs, resident, temporary = cost.time, cost.outputs, cost.persistent_bytes, cost.temporary_bytes
            time, repeats = timing.p50_ns, max(cost.count / timing.samples, 1)
        number = problem.add_node(name, time, reads, resident, temporary)

        is_resident, held = node.op in _RESIDENT_OPS, 0
        for port in dict.fromkeys((*outputs, *unrecorded[name])) if name in unrecorded else outputs:
            output, base = outputs.get(port), NO_TENSOR
            size = 0 if port == _CONTROL else _size(node, port, output, signatures)
            allocation = output.allocation_id if output else 0
            if allocation > 0:
                base = next((tensor for tensor in reads if allocations[tensor] == allocation), NO_TENSOR)
            if node.op == "ReadVariableOp" and reads:
                base = reads[0]
            is_kept = is_resident or (output is not None and output.persistent)
            held += (size or 0) if is_kept and base == NO_TENSOR else 0
            own_size = 0 if is_kept or base != NO_TENSOR else size or 0
            tensors[name, port] = tensor = problem.add_tensor(number, size or 0, own_size, base, repeats)
            allocations.append(allocation)
            if size is None:
                problem.unknown_sizes.add(tensor)
        if node.op in _VARIABLES:  # A handle's own size says nothing of the variable's.
            held = max(held, _declared_size(node, 0, signatures) or 0)
        if held > resident:
            problem.resident[number] = held
    return problem


def _size(node: Node, port: int, output: OutputCost | None, signatures: Signatures) -> int | None:
    """For a view of part of a buffer, a record gives the whole buffer's bytes, so the shape comes first."""
    if output is None:
        return _declared_size(node, port, signatures)
    if output.shape is not None and output.dtype in _ITEM_BYTES and min(output.shape, default=0) >= 0:
        return prod(output.shape) * _ITEM_BYTES[output.dtype]
    return output.bytes if output.bytes >= 0 else None


def _declared_size(node: Node, port: int, signatures: Signatures) -> int | None:
    attrs, dtype = node.attr, signatures.of(node, "CPU").output(port).dtype
    if node.op in _RESIDENT_OPS and "shape" in attrs and "dtype" in attrs:
        shape, dtype = attrs["shape"].shape, attrs["dtype"].type
    elif node.op == "Const" and "value" in attrs:
        shape = attrs["value"].tensor.tensor_shape
    elif "_output_shapes" in attrs and port < len(attrs["_output_shapes"].list.shape):
        shape = attrs["_output_shapes"].list.shape[port]
    else:
        return None
    if shape.unknown_rank or dtype not in _ITEM_BYTES or any(dim.size < 0 for dim in shape.dim):
        return None
    return prod(dim.size for dim in shape.dim) * _ITEM_BYTES[dtype]
