"""Writes each node to its device's graph, with a send and a receive in the place of each edge that leaves it."""

from collections import defaultdict
from collections.abc import Callable

from stepstats.errors import InputError
from stepstats.graph.model import Graph
from stepstats.graph.node import FreshNames, Node, Port, spell
from stepstats.graph.partition.loops import add_control_loops, empty_constant, typed
from stepstats.graph.partition.signatures import FLOAT, Signature, Signatures, Slot, is_on_host
from stepstats.protos import GraphDef, NodeDef
from stepstats.trace.devices import device_type

INCARNATION = "send_device_incarnation"
TRANSFER_OPS = frozenset({"_Send", "_Recv", "_HostSend", "_HostRecv"})

_CONTROL = -1
_SIGNAL = Slot(FLOAT)  # What stands for a control edge.


class Splitter:
    def __init__(
        self, graph: Graph, devices: dict[str, str], signatures: Signatures, incarnation: Callable[[str], int]
    ) -> None:
        self._graph, self._devices, self._incarnation = graph.copy(), dict(devices), incarnation
        self._new_name = FreshNames(self._graph.nodes, "/_").numbered
        self._pacing = add_control_loops(self._graph, self._devices, self._new_name)
        self._types = {device: device_type(device) for device in set(devices.values())}
        self._signatures: dict[str, Signature] = {
            node.name: signatures.of(node, self._types[self._devices[node.name]]) for node in self._graph
        }
        self._parts: defaultdict[str, GraphDef] = defaultdict(GraphDef)
        self._shared: dict[tuple[str, int, str, bool], str] = {}  # The receive, by producer, port, device and memory.
        self._templates: dict[tuple[str, str, int, bool, bool], tuple[NodeDef, NodeDef]] = {}
        self._constant, self._identity, self._pair_count = empty_constant(), typed("T"), 0
        # For the node that is being written:
        self._unpaced = 0
        self._reference_receives: list[NodeDef] = []

    def split(self) -> dict[str, GraphDef]:
        for node in self._graph:
            self._write(node)
        return dict(self._parts)

    def _write(self, node: Node) -> None:
        device, signature, pacing = self._devices[node.name], self._signatures[node.name], self._pacing.get(node.name)
        self._unpaced, has_two_memories = pacing.edges if pacing else 0, self._types[device] != "CPU"
        inputs, others = [], []
        for index, port in enumerate(node.inputs):
            name = port[0]
            sent, received = self._signatures[name].output(port[1]), signature.input(index)
            if self._devices[name] == device and not (
                has_two_memories and sent.on_host != received.on_host and sent.dtype and received.dtype
            ):
                inputs.append(spell(port))
            else:
                name = self._receive(port, sent, node, received)
                inputs.append(spell((name, 0)))
            if not sent.is_reference:
                others.append(name)
        for name in node.controls:
            others.append(name if self._devices[name] == device else self._receive_control(name, node))
            inputs.append("^" + others[-1])
        if pacing and self._unpaced > 0:
            inputs.append("^" + pacing.merge)
        # A variable is read as late as can be, so as to see the writes that this node was to wait for.
        while self._reference_receives:
            self._reference_receives.pop().input.extend("^" + name for name in dict.fromkeys(others))

        message = self._add(device, node.source, node.name)
        message.op, message.device, message.input[:] = node.op, device, inputs

    def _receive(self, port: Port, sent: Slot, consumer: Node, received: Slot) -> str:
        device = self._devices[consumer.name]
        if not received.dtype:
            received = Slot(sent.dtype, is_on_host(sent.dtype, self._types[device]))
        key = *port, device, received.on_host or self._types[device] == "CPU"
        if (name := self._shared.get(key)) is not None:
            return name
        if received.is_reference:
            raise InputError(f"{consumer.name} writes to {port[0]}, so they must be on one device")
        if not received.dtype:
            raise InputError(f"the type of {spell(port)} is not known: give its node the attribute _output_types")
        message = self._add_pair(port[0], spell(port), sent, consumer, received)
        if sent.is_reference:  # Each consumer reads the variable anew.
            message.attr["_start_time"].i = 0
            self._reference_receives.append(message)
        else:
            self._shared[key] = message.name
        return message.name

    def _receive_control(self, producer: str, consumer: Node) -> str:
        source, device = self._devices[producer], self._devices[consumer.name]
        key = producer, _CONTROL, device, False
        if (name := self._shared.get(key)) is None:
            signal = self._add(source, self._constant, self._new_name(f"{producer}/ctrl"))
            signal.op, signal.device, signal.input[:] = "Const", source, ["^" + producer]
            receive = self._add_pair(producer, signal.name, _SIGNAL, consumer, _SIGNAL)
            name = self._shared[key] = self._new_name(producer)
            identity = self._add(device, self._identity, name)
            identity.op, identity.device, identity.input[:] = "Identity", device, [receive.name]
        return name

    def _add_pair(self, producer: str, tensor: str, sent: Slot, consumer: Node, received: Slot) -> NodeDef:
        """Returns the receive."""
        source, target = self._devices[producer], self._devices[consumer.name]
        key = source, target, received.dtype, sent.on_host, received.on_host
        if key not in self._templates:
            self._templates[key] = self._make_templates(*key)
        send_template, receive_template = self._templates[key]
        send = self._add(source, send_template, self._new_name(producer))
        receive = self._add(target, receive_template, self._new_name(producer))
        send.input.append(tensor)
        self._pair_count += 1
        from_name, to_name = producer.encode(), consumer.name.encode()
        tensor_name = b"edge_%d_%b" % (self._pair_count, from_name)
        for attrs in (send.attr, receive.attr):
            attrs["tensor_name"].s, attrs["_src"].s, attrs["_dst"].s = tensor_name, from_name, to_name
        if source == target:
            receive.input.append("^" + send.name)
        elif pacing := self._pacing.get(consumer.name):
            receive.input.append("^" + pacing.merge)
            self._unpaced -= 1
        return receive

    def _make_templates(
        self, source: str, target: str, dtype: int, from_host: bool, to_host: bool
    ) -> tuple[NodeDef, NodeDef]:
        send = NodeDef(op="_HostSend" if from_host else "_Send", device=source)
        receive = NodeDef(op="_HostRecv" if to_host else "_Recv", device=target)
        for attrs, type_key in ((send.attr, "T"), (receive.attr, "tensor_type")):
            attrs[type_key].type = dtype  # type: ignore[assignment]
            attrs["send_device"].s, attrs["recv_device"].s = source.encode(), target.encode()
            attrs[INCARNATION].i, attrs["client_terminated"].b = self._incarnation(source), False
        return send, receive

    def _add(self, device: str, template: NodeDef, name: str) -> NodeDef:
        message = self._parts[device].node.add()
        message.CopyFrom(template)
        message.name = name
        return message
