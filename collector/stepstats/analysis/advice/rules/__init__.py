"""Every module of this package is imported, so that its rules register. docs/analysis.md lists them."""

import importlib
import pkgutil

from stepstats.analysis.advice.evidence import Evidence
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
    return sorted(worthwhile, key=lambda each: (-(each.saving_ns or 0), each.kind))
