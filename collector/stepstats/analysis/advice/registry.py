"""The rules of advice. To add one, write a function with `@rule` in any module of the `rules` package, or a new one."""

from collections.abc import Callable
from dataclasses import dataclass, field

from stepstats.analysis.advice.evidence import Evidence
from stepstats.trace.own_code import StackFrame

WORTHWHILE_SHARE = 0.02


@dataclass
class Advice:
    kind: str
    title: str
    saving_ns: int | None  # In a mean step: an estimate, for this item alone.
    evidence: str
    remedy: str
    stack: list[StackFrame] = field(default_factory=list)  # The user's own frames at the cause, innermost first.
    is_urgent: bool = False  # It ends the run or distorts every other figure, so it comes first whatever it saves.


Rule = Callable[[Evidence], Advice | None]
RULES: list[Rule] = []


def rule(function: Rule) -> Rule:
    """A rule is asked only about a run that has a step. It need not check that its saving is worth a mention."""
    RULES.append(function)
    return function
