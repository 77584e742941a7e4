"""Whether CUPTI may be unloaded between traced steps.

Replaying a CUDA graph that was traced before cuptiFinalize destroys the context, and another client of CUPTI
would lose its state. So one doubt rules it out for the rest of the process.
"""

import sys

from stepstats.cuda.other_profilers import other_client

# They put their work into CUDA graphs unasked.
_GRAPH_USERS = ("jax", "tensorflow")

_obstacle: str | None = None


def rule_out(reason: str) -> None:
    global _obstacle
    _obstacle = _obstacle or reason


def saw_graph() -> None:
    rule_out("the program uses CUDA graphs")


def obstacle() -> str | None:
    if user := next((name for name in _GRAPH_USERS if name in sys.modules), None):
        rule_out(f"{user} is loaded, and may use CUDA graphs")
    if client := other_client():
        rule_out(f"{client} may be using it too")
    return _obstacle
