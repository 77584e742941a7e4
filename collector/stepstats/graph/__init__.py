"""Tools that act on measured costs. They share one Graph, and none imports TensorFlow."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stepstats.graph.functions import FunctionLibrary
    from stepstats.graph.implementations.interface import Disagreement, Interface, interface
    from stepstats.graph.implementations.library import ImplementationLibrary
    from stepstats.graph.model import Graph
    from stepstats.graph.node import Node
    from stepstats.graph.optimizer.config import OptimizerConfig
    from stepstats.graph.optimizer.meta import MetaOptimizer, optimize
    from stepstats.graph.optimizer.passes import Context, DeadlineExceeded, Feedback, Pass
    from stepstats.graph.optimizer.pipeline import PassError
    from stepstats.graph.optimizer.registry import pass_names, register_pass
    from stepstats.graph.optimizer.results import Result

__all__ = [
    "Context",
    "DeadlineExceeded",
    "Disagreement",
    "Feedback",
    "FunctionLibrary",
    "Graph",
    "ImplementationLibrary",
    "Interface",
    "MetaOptimizer",
    "Node",
    "OptimizerConfig",
    "Pass",
    "PassError",
    "Result",
    "interface",
    "optimize",
    "pass_names",
    "register_pass",
]

# Loaded on first use: a training script that wants only `interface` should not pay for the optimizer.
_NAMES = {
    "functions": ["FunctionLibrary"],
    "implementations.interface": ["Disagreement", "Interface", "interface"],
    "implementations.library": ["ImplementationLibrary"],
    "model": ["Graph"],
    "node": ["Node"],
    "optimizer.config": ["OptimizerConfig"],
    "optimizer.meta": ["MetaOptimizer", "optimize"],
    "optimizer.passes": ["Context", "DeadlineExceeded", "Feedback", "Pass"],
    "optimizer.registry": ["pass_names", "register_pass"],
    "optimizer.pipeline": ["PassError"],
    "optimizer.results": ["Result"],
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _NAMES.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
