"""What a jitted function is for, judged by its compiled program and by the shapes that it takes and returns."""

import enum
import operator
import sys
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

from stepstats.frameworks.jax_results import Sample, no_array
from stepstats.frameworks.xla_programs import XlaProgram, find_executable

_LARGEST_HELD_SIZE = 1024  # A loss that the program drops still shows when the work is done. Larger ones are freed.

Shapes = set[tuple[int, ...]]


class Role(enum.Enum):
    UNKNOWN = enum.auto()
    LEADS = enum.auto()  # It computes gradients, or is the repeated call of a loop that has none.
    UPDATES = enum.auto()  # It takes the weights and something of their shapes, and returns weights.
    EVALUATES = enum.auto()  # It takes the weights, and does neither.
    HELPS = enum.auto()  # Anything else, such as preparing a batch.


def arrays_in(tree: object) -> list[Any]:
    jax = sys.modules["jax"]
    return [leaf for leaf in jax.tree_util.tree_leaves(tree) if isinstance(leaf, jax.Array)]


class Function:
    def __init__(self, jitted: Any) -> None:
        self.name: str = getattr(jitted, "__name__", "compiled")
        self.role = Role.UNKNOWN
        self.is_studied = self.has_backward = False
        self.program: XlaProgram | None = None  # The one that it compiled last.
        self.awaits_update = False  # It ends a micro-batch, and not a step.
        self.last_step = self.steps_in_a_row = -1  # After which it was called alone.
        self._runtime_executable = getattr(jitted, "runtime_executable", None)  # If it was compiled ahead of time.
        self._inputs: Counter[tuple[int, ...]] = Counter()
        self._outputs: Counter[tuple[int, ...]] = Counter()
        self._holds_sample = False
        self._path: list[Callable[[Any], Any]] = []

    def study(self, arguments: object, result: object, *, has_compiled: bool) -> None:
        """After its first call, and after each one that compiled."""
        self.is_studied = True
        if self._runtime_executable:
            executable, self._runtime_executable = self._runtime_executable(), None
            self.name = executable.hlo_modules()[0].name.removeprefix("jit_")
        else:
            executable = find_executable(self.name, is_newest=has_compiled)
        if executable is not None:
            self.program = XlaProgram(self.name, executable)
            self.has_backward |= self.program.has_backward
        leaves = sys.modules["jax"].tree_util.tree_leaves
        self._inputs, self._outputs = (
            Counter(leaf.shape for leaf in leaves(tree) if getattr(leaf, "ndim", 0)) for tree in (arguments, result)
        )
        self._path, self._holds_sample = _path_to_an_array(result), True
        self._holds_sample = getattr(self.sample_of(result)(), "size", 0) <= _LARGEST_HELD_SIZE

    @property
    def weights(self) -> Shapes:
        """For a function with a backward pass: it returns either new weights or their gradients."""
        return self._inputs.keys() & self._outputs.keys() or set(self._inputs) or {()}

    def role_beside(self, weights: Shapes) -> Role:
        if self.has_backward:
            return Role.LEADS
        if 2 * sum(self._inputs[shape] > self._outputs[shape] > 0 for shape in weights) > len(weights):
            return Role.UPDATES
        return Role.EVALUATES if 2 * len(weights & self._inputs.keys()) > len(weights) else Role.HELPS

    def sample_of(self, result: Any) -> Sample:
        """Gives one of the result's arrays, or None. All of them are ready at the same time."""
        try:
            array = result
            for step in self._path:
                array = step(array)
            if not hasattr(array, "is_ready"):
                return no_array
            if not self._holds_sample:
                return weakref.ref(array)
        except (LookupError, AttributeError, TypeError):  # It has no array, or this result has another structure.
            return no_array
        return lambda: array


def _path_to_an_array(result: object) -> list[Callable[[Any], Any]]:
    """To the smallest one. Flattening the whole result in every step would take too long."""
    jax = sys.modules["jax"]
    leaves = [
        (leaf.size, len(path), index, path, leaf)
        for index, (path, leaf) in enumerate(jax.tree_util.tree_leaves_with_path(result))
        if isinstance(leaf, jax.Array) and not jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.extended)
    ]
    if not leaves:
        return []
    *_, index, path, leaf = min(leaves)
    try:
        steps = list(map(_getter, path))
        found = result
        for step in steps:
            found = step(found)
        if found is leaf:
            return steps
    except Exception:  # The program's own containers need not give their children by key.
        pass
    return [jax.tree_util.tree_leaves, operator.itemgetter(index)]


def _getter(key: Any) -> Callable[[Any], Any]:
    if hasattr(key, "name"):
        return operator.attrgetter(key.name)
    return operator.itemgetter(key.idx if hasattr(key, "idx") else key.key)
