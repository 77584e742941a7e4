"""Every module of this package is imported, so that its rules register. docs/analysis.md lists them."""

import importlib
import pkgutil

from stepstats.analysis.advice.evidence import BOUND_SHARE, Evidence
from stepstats.analysis.advice.registry import RULES, Advice

_WORTHWHILE_SHARE = 0.02

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")


def advise(run: Evidence) -> list[Advice]:
    """The advice that is worth following, with the largest saving first."""
    if not run.split:
        return []
    found = filter(None, (rule(run) for rule in RULES))
    worthwhile = [each for each in found if each.saving_ns is None or each.saving_ns >= _WORTHWHILE_SHARE * run.step_ns]

    def order(advice: Advice) -> tuple[float, str]:
        """A busy machine stretches every part of a step, so a part that is a waste in itself comes before it."""
        most = BOUND_SHARE * run.step_ns if advice.kind == "busy_machine" else run.step_ns
        return -min(advice.saving_ns or 0, most), advice.kind

    return sorted(worthwhile, key=order)
