"""The kernels of torch.compile: makes an op of each call, and finds its modules. Nothing is compiled differently."""

import bisect
import re
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from stepstats import clock, torch_private
from stepstats.frameworks.pytorch.edges import Sources
from stepstats.frameworks.pytorch.inductor_code import NONE, Call, GeneratedCode, Modules
from stepstats.frameworks.pytorch.modules import ModuleIndex, join, live_modules, outermost
from stepstats.frameworks.pytorch.ops import Op, Result, ThreadOps
from stepstats.frameworks.pytorch.paths import Paths
from stepstats.frameworks.pytorch.places import Place
from stepstats.trace.model import LATEST_TIME

# In "L['self'].blocks[0]._modules['ln']", the names.
_ATTRIBUTE = re.compile(r"\['?([^\]']+)'?\]|\.(?!_modules\b)(\w+)|, '(\w+)'\)")
_MAX_AWAITING_BACKWARD = 1024  # Some forward runs never get one.


@dataclass(eq=False)
class ForwardLabels:
    """What a forward run tells its backward. It does not hold the graph, so it keeps no memory on the GPU alive."""

    caller: str | None = None  # The module that called the graph.
    owners: list[Modules] = field(default_factory=list)  # Of each input.
    users: list[Modules] = field(default_factory=list)  # Of each output.
    output_addresses: list[int] = field(default_factory=list)
    # Those of its backward's inputs. They are the same at each replay of a CUDA graph.
    saved_addresses: list[int] | None = None


@dataclass(eq=False)
class CompiledRun:
    """One call of a compiled graph."""

    graph: Any
    is_backward: bool
    input_ids: list[int]
    input_addresses: list[int] = field(default_factory=list)
    code: GeneratedCode | None = None
    input_results: list[Result] = field(default_factory=list)
    ident: int = 0
    start: int = 0  # Of the time in which it was observed.
    end: int = LATEST_TIME
    place: Place = field(default_factory=Place)
    kernels: list[tuple[int, Op]] = field(default_factory=list)  # The fused ones that ran, each after its line.
    replaced: list[tuple[dict[str, Any], str, Any]] = field(default_factory=list)
    modules_by_line: dict[int, Modules] | None = None
    # Its own, or those of the capture that it replays. In backward, those of its forward.
    forward: ForwardLabels | None = None


class _Kernel:
    """Stands in for a fused kernel in the generated module, for one observed run."""

    def __init__(self, name: str, kernel: Any, run: CompiledRun, code: GeneratedCode) -> None:
        self._kind, self._kernel, self._run, self._code = re.sub(r"_\d+$", "", name), kernel, run, code

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernel, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._kernel, args, kwargs)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._kernel.run, args, kwargs)

    def _call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = self._code.calls.get(sys._getframe(2).f_lineno)
        if call is None or threading.get_ident() != self._run.ident:
            return function(*args, **kwargs)
        results = [_result(args[position]) for position in call.written_positions if position < len(args)]
        start = clock.now()
        try:
            return function(*args, **kwargs)
        finally:
            self._run.kernels.append((call.line, Op(self._kind, start, clock.now(), outputs=results)))


class CompiledNames:
    def __init__(self) -> None:
        self._codes: dict[str, GeneratedCode] = {}  # By file.
        self._traced_nodes: dict[GeneratedCode, dict[str, list[str]]] = {}
        self._awaiting_backward: dict[int, ForwardLabels] = {}  # By the sequence number of the autograd node.

    def link_to_forward(self, run: CompiledRun, inputs: list[Any]) -> None:
        """Inductor captures forward and backward apart, so no one observer sees both."""
        if (number := torch_private.Inductor.running_node_number()) is not None:
            run.forward = forward = self._awaiting_backward.pop(number, None)
            if forward and forward.saved_addresses is None:
                forward.saved_addresses = list(map(_address, inputs))

    def await_backward(self, run: CompiledRun) -> None:
        """Call this as a forward run returns."""
        if run.forward and (number := torch_private.Inductor.new_node_number(run.graph)) is not None:
            self._awaiting_backward[number] = run.forward
            if len(self._awaiting_backward) > _MAX_AWAITING_BACKWARD:
                del self._awaiting_backward[next(iter(self._awaiting_backward))]

    def begin(self, run: CompiledRun, inputs: list[Any]) -> None:
        """`inputs` is empty if observing begins in the middle of the run, at a capture."""
        run.input_addresses, run.input_results = list(map(_address, inputs)), list(map(_result, inputs))
        if not run.is_backward and run.forward is None:
            run.forward = ForwardLabels()
        for module in torch_private.Inductor().generated_modules(run.graph):
            file, names = str(module.__file__), vars(module)
            if file not in self._codes:
                self._codes[file] = GeneratedCode(Path(file).read_text(encoding="utf-8"))
            run.code = code = self._codes[file]
            for name in code.kernels:
                if not isinstance(names[name], _Kernel):
                    run.replaced.append((names, name, names[name]))
                    names[name] = _Kernel(name, names[name], run, code)
        run.ident, run.start, run.end = threading.get_ident(), clock.now(), LATEST_TIME

    def restore(self, run: CompiledRun) -> None:
        run.end = min(run.end, clock.now())
        while run.replaced:
            names, name, kernel = run.replaced.pop()
            names[name] = kernel

    def end(self, run: CompiledRun, outputs: Any) -> None:
        self.restore(run)
        if run.code and run.forward and not run.is_backward and isinstance(outputs, (list, tuple)):
            run.forward.output_addresses = list(map(_address, outputs))

    def find_models(self, runs: list[CompiledRun]) -> list[Any]:
        """A compiled function calls its modules unseen. They are the ones whose parameters it takes."""
        new = [run for run in runs if run.code and not run.is_backward and run.code not in self._traced_nodes]
        if not new:
            return []
        modules = live_modules()
        traced = [each for each in modules if isinstance(each, torch.fx.GraphModule)]
        graphs = list(map(torch_private.Inductor.module_stacks, traced))
        for run in new:
            assert run.code is not None
            self._traced_nodes[run.code] = _best_graph(run.code, graphs)
        wanted = {each for run in new if not run.place.chain for each in run.input_ids}
        candidates = (each for each in modules if wanted and not isinstance(each, torch.fx.GraphModule))
        return outermost(each for each in candidates if not wanted.isdisjoint(map(id, each.parameters())))

    def label(self, run: CompiledRun, index: ModuleIndex, paths: Paths) -> None:
        """In the order in which they ran."""
        if run.code is None or (forward := run.forward) is None:
            return
        if run.is_backward:
            users = dict(zip(forward.output_addresses, forward.users, strict=False)) | {0: NONE}
            saved = [users.get(address, NONE) for address in run.input_addresses or forward.saved_addresses or ()]
            has_gradient_for_each = len(forward.owners) == len(run.code.outputs)
            run.modules_by_line = run.code.backward(saved, forward.owners if has_gradient_for_each else [])
            return
        owners = [frozenset(index.tensors[each][:1]) if each in index.tensors else NONE for each in run.input_ids]
        caller = paths.of(run.place.chain) if run.place.chain else None
        nodes = _resolved(self._traced_nodes.get(run.code, {}), caller, NONE.union(*owners), index)
        run.modules_by_line, forward.users = run.code.forward(owners, nodes)
        forward.caller, forward.owners = caller, owners


def link_compiled(
    runs: list[CompiledRun],
    threads: dict[int, ThreadOps],
    names: CompiledNames,
    index: ModuleIndex,
    paths: Paths,
    sources: Sources,
) -> None:
    """Gives the ops that these runs made their modules and their edges, from the lines that ran them."""
    forwards: dict[Op, CompiledRun] = {}  # By each of their ops.
    for run in runs:
        every = threads[run.ident].ops if run.ident in threads else []
        first, stop = (bisect.bisect_left(every, time, key=lambda op: op.start) for time in (run.start, run.end))
        ops = every[first:stop]
        if not run.is_backward:
            forwards |= dict.fromkeys(ops, run)
        elif run.forward is None and ops and (node := ops[0].node) and node.origin:
            run.forward = next((forwards[op].forward for op in node.origin.parts or () if op in forwards), None)
        names.label(run, index, paths)
        caller = run.forward.caller if run.is_backward and run.forward and not run.place.chain else None
        for op in ops:
            op.fused = () if caller is None else (caller,)
        if run.code is None:
            continue
        # What has last written each buffer.
        writers: dict[str, tuple[Op, int]] = {}
        inputs = {name: position for position, name in enumerate(run.code.inputs) if position < len(run.input_ids)}
        for call, op in _with_calls(run, run.code, ops):
            op.fused = tuple(sorted((run.modules_by_line or {}).get(call.line, ()))) or op.fused
            op.values = call.values or None
            for name in call.reads:
                if name not in writers and name in inputs and not run.is_backward:
                    position = inputs[name]
                    result = run.input_results[position] if run.input_results else (None, None)
                    writers[name] = sources.of(run.input_ids[position], result, op), 0
                if name in writers:
                    op.inputs.append(writers[name])
            writers |= {name: (op, slot) for slot, name in enumerate(call.writes)}


def _with_calls(run: CompiledRun, code: GeneratedCode, ops: list[Op]) -> Iterator[tuple[Call, Op]]:
    """A fused kernel has told us its line. The library's ops come in the order of the lines that call them."""
    lines = {op: line for line, op in run.kernels}
    calls, position = list(code.calls.values()), 0
    positions = {call.line: position for position, call in enumerate(calls)}
    for op in ops:
        if op in lines:
            position = positions[lines[op]] + 1
            yield code.calls[lines[op]], op
            continue
        names = {name.rpartition(".")[2] for name in (op.kind, op.recipe)}
        for later in range(position, len(calls)):
            if calls[later].is_fused:
                break
            if calls[later].function in names:
                position = later + 1
                yield calls[later], op
                break


def _result(value: Any) -> Result:
    return (value.dtype, value.shape) if isinstance(value, torch.Tensor) else (None, None)


def _address(value: Any) -> int:
    return value.data_ptr() if isinstance(value, torch.Tensor) and value.layout == torch.strided else 0


def _best_graph(code: GeneratedCode, graphs: list[dict[str, str]]) -> dict[str, list[str]]:
    """The attributes that lead to each traced node's module. Where several graphs fit, what they agree on."""
    named = {node for call in code.calls.values() for node in call.source_nodes}
    fits = [(len(named & graph.keys()), -len(graph)) for graph in graphs]
    best = [graph for graph, fit in zip(graphs, fits, strict=True) if fit == max(fits)]
    return {
        node: ["".join(parts) for parts in _ATTRIBUTE.findall(best[0][node])]
        for node in named
        if best and node in best[0] and all(graph.get(node) == best[0][node] for graph in best)
    }


def _resolved(nodes: dict[str, list[str]], caller: str | None, weighted: Modules, index: ModuleIndex) -> dict[str, str]:
    """Each list starts with a variable: the one module, if any, under which they reach most of the graph's weights."""
    by_variable: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for node, names in nodes.items():
        attributes = (name for name in names[1:] if name not in torch_private.WRAPPED_CHILDREN)
        by_variable[names[0] if names else ""][node] = "/".join(attributes)
    above = {"/".join(path.split("/")[:depth]) for path in weighted for depth in range(path.count("/") + 2)}

    found: dict[str, str] = {}
    for variable, relative in by_variable.items():
        fits = {base: sum(join(base, path) in weighted for path in set(relative.values())) for base in above}
        best = [base for base, fit in fits.items() if fit and fit == max(fits.values())]
        if caller is not None and (variable in ("", "self") or caller in best):
            best = [caller]
        if len(best) == 1:
            found |= {node: join(best[0], path) for node, path in relative.items()}
    return {node: path for node, path in found.items() if path in index.modules}
