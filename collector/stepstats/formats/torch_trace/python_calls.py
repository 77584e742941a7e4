"""Modules and call stacks, from the Python calls that `with_stack=True` records."""

import re

import numpy as np

from stepstats.formats.torch_trace.events import Category, Events, numbered
from stepstats.formats.torch_trace.nesting import holding, nested
from stepstats.trace.model import CodeLine
from stepstats.trace.table import Array, Table, lookup

_MAX_NESTING = 500  # This limits modules and annotations. Each level makes the names below it longer.

_MODULE = "nn.Module: "
_WRAPPER = re.compile(r"((Distributed|FullySharded)?DataParallel|OptimizedModule|CheckpointWrapper)_\d+")
_LINE = re.compile(r"(.*)\((\d{1,9})\): (.*)")
_IN_TORCH = re.compile(r"(^|[/\\])torch[/\\]")
_STACK_DEPTH = 32  # Our own runs have the same limit.


def module_calls(events: Events) -> Table:
    calls = events.of(Category.PYTHON)
    return nested(calls.take(events.named(calls, re.escape(_MODULE))))


def module_paths(events: Events, calls: Table, is_repeated: Array) -> list[str]:
    """The path of each call. PyTorch names a module by its class and a count, not by its attribute.

    A call that checkpointing repeats has lost its callers, so it gets the path that the module had before.
    """
    paths = [""] * len(calls)
    earlier: dict[int, str] = {}
    names, parents, repeats = calls["name"].tolist(), calls["parent"].tolist(), is_repeated.tolist()
    for row in np.argsort(calls["start"], kind="stable").tolist():
        name, parent = names[row], parents[row]
        if repeats[row] and (parent < 0 or not repeats[parent]) and name in earlier:
            paths[row] = earlier[name]
            continue
        outer, own = paths[parent] if parent >= 0 else "", events.names[name].removeprefix(_MODULE)
        paths[row] = earlier[name] = outer if _WRAPPER.fullmatch(own) else below(outer, own)
    return paths


def below(path: str, name: str) -> str:
    joined = f"{path}/{name}" if path and name else path or name
    if joined.count("/") > _MAX_NESTING:
        raise ValueError(f"its modules or annotations nest more than {_MAX_NESTING} deep")
    return joined


def call_stacks(events: Events, spans: Table) -> tuple[Array, dict[int, tuple[CodeLine, ...]]]:
    """Each span's stack id, or 0, and the stacks. They leave out PyTorch's own frames, as ours do."""
    ids: dict[tuple[CodeLine, ...], int] = {(): 0}
    calls = events.of(Category.PYTHON)
    if len(calls):
        lines = {name: _code_line(events.names[name]) for name in np.unique(calls["name"]).tolist()}
        calls = nested(calls.take(np.isin(calls["name"], [name for name, line in lines.items() if line])))
        stacks: list[tuple[CodeLine, ...]] = []
        for name, parent in calls.rows("name", "parent"):
            stacks.append((stacks[parent][1 - _STACK_DEPTH :] if parent >= 0 else ()) + lines[name])
        used, which = np.unique(holding(calls, spans), return_inverse=True)
        found = [stacks[call] if call >= 0 else () for call in used.tolist()]
    else:  # Until 2022, each op had its stack as text, innermost call first.
        which, texts = numbered(events.arguments(spans, "call_stack"))
        found = [
            tuple(line for each in text.split(";") for line in _code_line(each))[_STACK_DEPTH - 1 :: -1]
            for text in texts
        ]
    numbers = np.array([ids.setdefault(stack, len(ids)) for stack in found], np.int64)
    return lookup(numbers, which, 0), {number: stack for stack, number in ids.items() if number}


def _code_line(text: str) -> tuple[CodeLine, ...]:
    """One line or none. The trace has one number for a call, which is mostly the function's first line."""
    match = _LINE.fullmatch(text)
    if match is None or _IN_TORCH.search(match[1]):
        return ()
    return (CodeLine(match[1], int(match[2]), match[3], int(match[2])),)
