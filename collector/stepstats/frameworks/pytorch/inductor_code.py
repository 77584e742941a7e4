"""Works out which modules each kernel of a compiled graph came from, from the code that Inductor wrote for it.

Only that code is sure to exist: the graph may have come from Inductor's cache, or been compiled before we came.
In forward, its comments name the traced nodes behind most kernels, and parameters give away the rest.
In backward, a kernel belongs to the parameters whose gradients it writes, or else to the forward kernels
that used what it reads.
"""

import ast
import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from stepstats.trace.ops import flops

_SOURCE_NODES = re.compile(r"Source Nodes: \[([^\]]*)\]")
_PRODUCTS = "extern_kernels."
_LIBRARY_CALLS = (_PRODUCTS, "torch.ops.", "aten.")
_CONVOLUTION_ARGUMENTS: dict[str | None, int] = {
    "stride": flops.STRIDE,
    "padding": flops.PADDING,
    "dilation": flops.DILATION,
    "transposed": flops.TRANSPOSED,
}

Modules = frozenset[str]
NONE: Modules = frozenset()


@dataclass
class Call:
    line: int
    is_fused: bool
    is_whole_op: bool  # An op that Inductor left to PyTorch, such as attention. Products and convolutions are not.
    source_nodes: list[str]
    function: str = ""  # Of a library's, such as "addmm".
    values: dict[int, Any] = field(default_factory=dict)  # A convolution's arguments that are no tensors, by position.
    reads: list[str] = field(default_factory=list)
    writes: list[str] = field(default_factory=list)
    written_positions: list[int] = field(default_factory=list)


class GeneratedCode:
    """Buffers are known by the first variable that held them."""

    def __init__(self, source: str) -> None:
        self.kernels: list[str] = []  # The global names of the fused ones.
        self.inputs: list[str] = []
        self.outputs: list[str] = []
        self.calls: dict[int, Call] = {}  # By line, in order.
        self._lines = source.split("\n")
        self._aliases: dict[str, str] = {}
        self._unwritten: set[str] = set()

        tree = ast.parse(source)
        for statement in tree.body:
            match statement:
                case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(ast.Name("async_compile")))):
                    self.kernels.append(name)
        functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
        for function in sorted(functions, key=lambda each: each.lineno):
            if function.name == "call" or function.name.startswith("partition_"):
                for statement in _statements(function.body):
                    self._read(statement, is_outermost=function.name == "call")

    def forward(self, inputs: Sequence[Modules], nodes: Mapping[str, str]) -> tuple[dict[int, Modules], list[Modules]]:
        """The modules of each call, and those that use each output. `inputs` has those of the parameters."""
        weights = {name: modules for name, modules in zip(self.inputs, inputs, strict=False) if modules}
        by_line: dict[int, Modules] = {}
        readers: defaultdict[str, Modules] = defaultdict(frozenset)
        writers: dict[str, Modules] = {}
        for line, call in self.calls.items():
            weighted = _union(weights, call.reads)
            traced = [nodes[node] for node in call.source_nodes if node in nodes]
            # A library's call is listed after the views and casts that lead up to it.
            by_line[line] = modules = weighted.union(traced) if call.is_fused else frozenset(traced[-1:]) or weighted
            if call.reads and all(name in weights for name in call.reads):
                weights |= dict.fromkeys(call.writes, weighted)
            # A whole op's backward may need its result, as attention's does.
            for name in call.reads + (call.writes if call.is_whole_op else []):
                readers[name] |= modules
            writers |= dict.fromkeys(call.writes, modules)
        return by_line, [weights.get(name) or readers[name] or writers.get(name, NONE) for name in self.outputs]

    def backward(self, saved: Sequence[Modules], gradients: Sequence[Modules]) -> dict[int, Modules]:
        """`saved` has the modules that used each input in forward, and `gradients` the owner of each output."""
        inputs = {name: each for name, each in zip(self.inputs, saved, strict=False) if not name.startswith("tangent")}
        owners = {name: each for name, each in zip(self.outputs, gradients, strict=False) if each}
        by_line = {}
        for line, call in reversed(self.calls.items()):
            written, read = _union(owners, call.writes), _union(inputs, call.reads)
            if call.is_whole_op:  # It is the backward of one forward op, which used all that it reads.
                read = read.intersection(*(inputs[name] for name in call.reads if inputs.get(name))) or read
            by_line[line] = written or read
            # A cast or the end of a sum: what it reads is that gradient already.
            if written and len(call.reads) == len(call.writes) == 1:
                owners.setdefault(call.reads[0], written)
        return by_line

    def _read(self, statement: ast.stmt, *, is_outermost: bool) -> None:
        match statement:
            case ast.Assign([ast.Tuple(names)], ast.Name("args")) if is_outermost:
                self.inputs = [ast.unparse(name) for name in names]
            case ast.Return(ast.Tuple(values)) if is_outermost:
                self.outputs = [next(self._buffers(value), "") for value in values]
            case ast.Expr(ast.Call() as call):
                self._read_call(call, None)
            case ast.Assign([ast.Name(name)], value):
                if isinstance(value, ast.Call) and self._read_call(value, name):
                    return
                if "empty_strided" in (text := self._lines[statement.lineno - 1]) or text.endswith("# reuse"):
                    self._unwritten.add(name)
                elif (original := next(self._buffers(value), name)) != name:
                    self._aliases[name] = original

    def _read_call(self, node: ast.Call, result: str | None) -> bool:
        function = ast.unparse(node.func)
        is_fused = function.partition(".")[0] in self.kernels
        if not is_fused and not function.startswith(_LIBRARY_CALLS):
            return False
        is_whole_op = not is_fused and not function.startswith(_PRODUCTS)
        source_nodes = self._source_nodes(node.lineno)
        call = Call(node.lineno, is_fused, is_whole_op, source_nodes, writes=[result] if result else [])
        call.function = function.removeprefix("torch.ops.").split(".")[:2][-1].removeprefix("bias_")
        if call.function.startswith("convolution"):
            call.values = _literal_arguments(node)
        arguments = [*node.args, *(keyword.value for keyword in node.keywords if keyword.arg != "stream")]
        for position, argument in enumerate(arguments):
            for name in self._buffers(argument):
                if name in self._unwritten:
                    call.writes.append(name)
                    call.written_positions.append(position)
                else:
                    call.reads.append(name)
        self._unwritten.difference_update(call.writes)
        self.calls[node.lineno] = call
        return True

    def _source_nodes(self, line: int) -> list[str]:
        """A few lines, such as the choice of a stream, can stand between a call and its comment."""
        for number in range(line - 1, max(line - 6, next(reversed(self.calls), 0)), -1):
            if found := _SOURCE_NODES.search(self._lines[number - 1]):
                return found[1].split(", ")
        return []

    def _buffers(self, node: ast.expr) -> Iterator[str]:
        match node:
            case ast.Name(name) if not re.fullmatch(r"[su]\d+|.*_[xyr]\d*_?numel|ps\d+", name):  # Sizes.
                yield self._aliases.get(name, name)
            case ast.Subscript(value) | ast.Call(args=[value, *_]):
                yield from self._buffers(value)
            case ast.List(values):
                for value in values:
                    yield from self._buffers(value)


def _literal_arguments(node: ast.Call) -> dict[int, Any]:
    values = {}
    named = {
        _CONVOLUTION_ARGUMENTS[each.arg]: each.value for each in node.keywords if each.arg in _CONVOLUTION_ARGUMENTS
    }
    for position, argument in (dict(enumerate(node.args)) | named).items():
        with contextlib.suppress(ValueError):
            values[position] = ast.literal_eval(argument)
    return values


def _statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in body:
        if isinstance(statement, ast.With):
            yield from _statements(statement.body)
        else:
            yield statement


def _union(modules: Mapping[str, Modules], names: list[str]) -> Modules:
    return NONE.union(*(modules[name] for name in names if name in modules))
