"""A GraphDef's function library."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from stepstats.graph.node import FreshNames, Node
from stepstats.protos import AttrValue, FunctionDef, FunctionDefLibrary, NodeDef

INTERFACE = "api_implements"
FORWARD_OF, BACKWARD_OF = "backward_function_name", "forward_function_name"  # Each names the other half.


class FunctionLibrary:
    """The functions of a `GraphDef` by name, in their original order. The `message` is never edited."""

    def __init__(self, message: FunctionDefLibrary) -> None:
        self._message = message
        self.functions: dict[str, FunctionDef] = {function.signature.name: function for function in message.function}
        self._names = FreshNames(self.functions)

    def fresh_name(self, base: str) -> str:
        """Return a name `<base>_<n>` that no function has, and that no earlier call returned."""
        return self._names.numbered(base)

    def called_by(self, node: Node | NodeDef) -> Iterator[str]:
        """Yield the names of the functions that `node` refers to, as its op or in its attributes."""
        if self.functions:
            yield from (name for name in (node.op, *_named_in(node.attr)) if name in self.functions)

    def reachable(self, nodes: Iterable[Node | NodeDef], *, with_equivalents: bool = True) -> list[str]:
        """Return the functions that `nodes` may call, directly or not, in the order of the library.

        This includes gradient functions and, if `with_equivalents` is true, other implementations of an interface.
        """
        if not self.functions:
            return []
        related: defaultdict[str, list[str]] = defaultdict(list)
        implementations: defaultdict[bytes, list[str]] = defaultdict(list)
        for gradient in self._message.gradient:
            related[gradient.function_name].append(gradient.gradient_func)
        for name, function in self.functions.items():
            if INTERFACE in function.attr:
                implementations[function.attr[INTERFACE].s].append(name)
        pending = [name for node in nodes for name in self.called_by(node)]
        pending += [gradient.gradient_func for gradient in self._message.registered_gradients]
        seen: set[str] = set()
        while pending:
            if (name := pending.pop()) in seen or name not in self.functions:
                continue
            seen.add(name)
            function = self.functions[name]
            pending += related[name]
            pending += _named_in(function.attr)
            pending += (called for node in function.node_def for called in self.called_by(node))
            pending += (text_attr(function, key) for key in (FORWARD_OF, BACKWARD_OF))
            if with_equivalents and INTERFACE in function.attr:
                pending += implementations.pop(function.attr[INTERFACE].s, ())
        return [name for name in self.functions if name in seen]

    def to_message(self, names: Iterable[str] | None = None) -> FunctionDefLibrary:
        """Return a library message with the functions in `names`, or with all functions.

        Pass `reachable(nodes)` to get only what a part of the graph needs.
        """
        kept = self.functions if names is None else {name: self.functions[name] for name in names}
        message = FunctionDefLibrary()
        message.CopyFrom(self._message)
        del message.function[:], message.gradient[:]
        message.function.extend(kept.values())
        message.gradient.extend(
            gradient
            for gradient in self._message.gradient
            if gradient.function_name in kept or gradient.function_name not in self.functions
        )
        return message


def text_attr(function: FunctionDef, key: str) -> str:
    return function.attr[key].s.decode(errors="replace") if key in function.attr else ""


def _named_in(attrs: Mapping[str, AttrValue]) -> Iterator[str]:
    pending = list(attrs.values())
    while pending:
        value = pending.pop()
        kind = value.WhichOneof("value")
        for function in (value.func,) if kind == "func" else value.list.func if kind == "list" else ():
            yield function.name
            pending.extend(function.attr.values())
