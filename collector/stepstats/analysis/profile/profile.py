"""Profile, the entry point to the four views."""

from typing import Any

from stepstats.analysis.profile.model import Measurements
from stepstats.analysis.profile.options import Options
from stepstats.analysis.profile.views import View


class Profile(Measurements):
    """Every node of a run with its time, memory and FLOPs. It is what `stepstats view` shows.

    Make one with `Profile(traces)` or `Profile.from_files(*inputs)`, and index it by a node's name. By default, the
    steps and the ranks are averaged.

    Args:
        traces: The `Trace` of one process, or one for each rank.
        step: Use only the step with this number, which counts from the end if it is negative. "outside" selects what
            ran in no step.
        phase: Use only the work of one phase, such as "backward".

    Raises:
        IndexError: The step does not exist.
        ValueError: The phase is unknown.

    Example:
        from stepstats import Profile

        profile = Profile.from_files("runs/example")
        print(profile.view("scope").root.total.host_ns)
    """

    def view(self, kind: str, options: Options | None = None, **changes: Any) -> View:
        """Arrange the nodes as a tree, and return it.

        Args:
            kind: "scope", "op", "graph" or "code".
            options: Which nodes to show, and in what order.
            changes: Single fields of `options` to replace, such as `order_by="micros"`.
        """
        return View(self, kind, Options(**(vars(options or Options()) | changes)))
