"""Every module of this package is imported, so that its rules register. docs/analysis.md lists them."""

import importlib
import pkgutil

from stepstats.analysis.advice.evidence import BOUND_SHARE, Evidence
from stepstats.analysis.advice.registry import RULES, WORTHWHILE_SHARE, Advice

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")


def advise(run: Evidence) -> list[Advice]:
    """The advice that is worth following, with the largest saving first."""
    if not run.split:
        return []
    found = list(filter(None, (rule(run) for rule in RULES)))
    for each in found:
        each.saving_ns = each.saving_ns and min(each.saving_ns, run.step_ns)
    least_ns = WORTHWHILE_SHARE * run.step_ns
    worthwhile = [each for each in found if each.is_urgent or each.saving_ns is None or each.saving_ns >= least_ns]

    def order(advice: Advice) -> tuple[bool, float, str]:
        """A busy machine stretches every part of a step, so a part that is a waste in itself comes before it."""
        most = BOUND_SHARE * run.step_ns if advice.kind == "busy_machine" else run.step_ns
        return not advice.is_urgent, -min(advice.saving_ns or 0, most), advice.kind

    return sorted(worthwhile, key=order)
