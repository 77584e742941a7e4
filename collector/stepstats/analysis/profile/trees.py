"""The four ways to arrange a profile's nodes. Nothing here recurses, since a graph can be as deep as it is large."""

import re
from typing import NamedTuple

import numpy as np

from stepstats.analysis.profile.nodes import NONE, Nodes
from stepstats.errors import InputError
from stepstats.trace.model import CodeLine
from stepstats.trace.table import Array

ROOT = "_TFProfRoot"
GRADIENT = " (gradient)"
MAX_SCOPE_DEPTH = 4096  # Each scope is named by its whole path, so their names take the square of this.

_FORWARD_NAME = re.compile(r"gradients/(.+?)_grad/", re.DOTALL)
_LONG_FUNCTION = 20


class Tree(NamedTuple):
    """Entry 0 is the root. Siblings are in the order that ties keep."""

    names: list[str]
    parents: Array
    entry_of: Array  # For each node, or NONE if it does not count.


class Layout(NamedTuple):
    """A tree in depth-first order, in which what is below the entry at place i is at i + 1 to ends[i]."""

    order: Array
    depths: Array
    ends: Array


def lay_out(parents: Array, *keys: Array) -> Layout:
    """Siblings are sorted by the keys. An entry whose parent is NONE is left out, apart from the root."""
    by_parent = np.lexsort((*keys[::-1], parents))
    bounds = np.searchsorted(parents[by_parent], np.arange(len(parents) + 1)).tolist()
    children = by_parent.tolist()
    ends: list[int] = []
    order, depths, depth, stack = list[int](), [], 0, [0]
    while stack:
        if (entry := stack.pop()) < 0:
            ends[~entry], depth = len(order), depth - 1
            continue
        order.append(entry)
        depths.append(depth)
        ends.append(len(order))
        if below := children[bounds[entry] : bounds[entry + 1]]:
            stack += ~(len(order) - 1), *below[::-1]
            depth += 1
    return Layout(np.array(order), np.array(depths), np.array(ends))


def scope_tree(nodes: Nodes, counts: Array) -> Tree:
    """A node above one that counts, counts too."""
    above: dict[str, str | None] = {}
    for number in np.flatnonzero(counts).tolist():
        name: str | None = nodes.names[number]
        if name and name.count("/") > MAX_SCOPE_DEPTH:
            raise InputError(f"the node {name[:40]}... is more than {MAX_SCOPE_DEPTH:,} scopes deep")
        while name is not None and name not in above:
            above[name] = parent = name.rpartition("/")[0].rstrip("/") or None
            name = parent
    names = sorted(above)
    places: dict[str | None, int] = {None: 0} | {name: place for place, name in enumerate(names, 1)}
    parents = np.array([NONE, *(places[above[name]] for name in names)])
    return Tree([ROOT, *names], parents, np.array([places.get(name, NONE) for name in nodes.names], np.int64))


def graph_tree(nodes: Nodes, counts: Array) -> Tree:
    """A node is below the consumer that reaches it first. A cycle that nothing consumes starts at its first name."""
    inputs = [[producer for producer, _ in nodes.inputs(number) if producer != NONE] for number in range(len(nodes))]
    consumed = {producer for producers in inputs for producer in producers}
    starts = sorted(range(len(nodes)), key=lambda number: (number in consumed, nodes.names[number]))
    names, parents, entry_of = [ROOT], [NONE], [NONE] * len(nodes)
    is_counted, is_seen = counts.tolist(), bytearray(len(nodes))
    stack = [(number, 0) for number in reversed(starts)]
    while stack:
        number, parent = stack.pop()
        if not is_seen[number]:
            is_seen[number] = True
            if is_counted[number]:
                parents.append(parent)
                entry_of[number] = parent = len(names)
                names.append(nodes.names[number])
            stack += [(producer, parent) for producer in reversed(inputs[number])]
    return Tree(names, np.array(parents), np.array(entry_of, np.int64))


def op_tree(nodes: Nodes, counts: Array) -> Tree:
    """All directly below the root. The view chains them once they are sorted."""
    numbers = np.flatnonzero(counts).tolist()
    places = {op: place for place, op in enumerate(sorted({nodes.ops[number] for number in numbers}), 1)}
    entry_of = np.full(len(nodes), NONE)
    entry_of[numbers] = [places[nodes.ops[number]] for number in numbers]
    return Tree([ROOT, *places], np.array([NONE] + [0] * len(places)), entry_of)


def code_tree(nodes: Nodes, counts: Array) -> Tree:
    """Backward work is under the stack of its forward, with each frame marked. A node with no stack is left out."""
    stacks = {number: stack for number in range(len(nodes)) if (stack := nodes.call_stack(number))}
    of_forward = {
        number: found[1]
        for number in stacks
        if not nodes.infos[number].is_op and (found := _FORWARD_NAME.search(nodes.names[number]))
    }
    names, parents, entry_of = [ROOT], [NONE], np.full(len(nodes), NONE)
    places: dict[tuple[int, str], int] = {}
    leaves: dict[tuple[int, str], int] = {}  # By the identity of a stack, which is quicker than its hash.
    for number in sorted(stacks, key=lambda each: (of_forward.get(each, ""), nodes.names[each])):
        stack = stacks[number]
        if number in of_forward:
            forward = nodes.numbers.get(of_forward[number], NONE)
            stack = () if forward in of_forward else stacks.get(forward, ())
        is_backward = number in of_forward or "backward" in nodes.logged_types(number)
        key = id(stack), GRADIENT if is_backward else ""
        if stack and key not in leaves:
            entry = 0
            for line in stack:
                name = _frame(line) + key[1]
                if (entry, name) not in places:
                    places[entry, name] = len(names)
                    names.append(name)
                    parents.append(entry)
                entry = places[entry, name]
            leaves[key] = entry
        if stack and counts[number]:
            entry_of[number] = leaves[key]

    is_needed = np.zeros(len(names), bool)
    is_needed[entry_of[entry_of != NONE]] = True
    for entry in reversed(range(1, len(names))):
        is_needed[parents[entry]] |= is_needed[entry]
    return Tree(names, np.where(is_needed, parents, NONE), entry_of)


def _frame(line: CodeLine) -> str:
    function = line.function if len(line.function) < _LONG_FUNCTION else f"{line.function[: _LONG_FUNCTION - 3]}..."
    file = re.split(r"[/\\]", line.file)[-1]
    return f"{file}:{line.line}:{function}"


TREES = {"scope": scope_tree, "op": op_tree, "graph": graph_tree, "code": code_tree}
