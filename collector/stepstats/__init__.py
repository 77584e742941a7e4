"""stepstats: a GPU-aware step profiler that is cheap enough to leave on."""

import importlib
from typing import TYPE_CHECKING

from stepstats import displayed

if TYPE_CHECKING:
    from stepstats.analysis.comparison import compare
    from stepstats.analysis.costs.model import CostModel, CostModelManager
    from stepstats.analysis.costs.node_cost import NodeCost, TimeSource
    from stepstats.analysis.prediction import predict, predict_files
    from stepstats.analysis.profile import Profile
    from stepstats.analysis.summary.build import summarize
    from stepstats.analysis.summary.scan import summarize_files
    from stepstats.errors import InputError
    from stepstats.exports import export
    from stepstats.formats.parquet import open_tables
    from stepstats.formats.reading import load
    from stepstats.record.collector import StepStatsCollector
    from stepstats.record.outputs import Output
    from stepstats.trace.memory_report import MemoryReport
    from stepstats.trace.model import Trace
    from stepstats.ui.report import write_report

__all__ = [
    "CostModel",
    "CostModelManager",
    "InputError",
    "MemoryReport",
    "NodeCost",
    "Output",
    "Profile",
    "StepStatsCollector",
    "TimeSource",
    "Trace",
    "compare",
    "export",
    "load",
    "open_tables",
    "predict",
    "predict_files",
    "summarize",
    "summarize_files",
    "write_report",
]

# Loaded on first use, so that neither a training process nor `stepstats --help` pays for the other's imports.
_MODULES = {
    "CostModel": "analysis.costs.model",
    "CostModelManager": "analysis.costs.model",
    "InputError": "errors",
    "MemoryReport": "trace.memory_report",
    "NodeCost": "analysis.costs.node_cost",
    "Output": "record.outputs",
    "StepStatsCollector": "record.collector",
    "TimeSource": "analysis.costs.node_cost",
    "Trace": "trace.model",
    "compare": "analysis.comparison",
    "export": "exports",
    "predict": "analysis.prediction",
    "predict_files": "analysis.prediction",
    "open_tables": "formats.parquet",
    "Profile": "analysis.profile",
    "write_report": "ui.report",
    "load": "formats.reading",
    "summarize": "analysis.summary.build",
    "summarize_files": "analysis.summary.scan",
}

displayed.load_forms = lambda: importlib.import_module(f"{__name__}.ui.results")


def load_ipython_extension(shell: object) -> None:
    """`%load_ext stepstats` calls this, which adds the `%%stepstats` cell magic."""
    importlib.import_module(f"{__name__}.integrations.magic").register(shell)


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
