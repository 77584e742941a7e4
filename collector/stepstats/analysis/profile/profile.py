"""Profile, the entry point to the four views."""

from typing import Any

from stepstats.analysis.profile.model import Measurements
from stepstats.analysis.profile.options import Options
from stepstats.analysis.profile.views import View


class Profile(Measurements):
    """Every node of a run with its time, memory and FLOPs. It is what `stepstats view` shows.

    `step` is a step's number, which counts from the end if it is negative, or "outside" for what ran in no step.
    By default the steps and the ranks are averaged. `phase` keeps only the work of one phase, such as "backward".
    Raises IndexError for a step that is not there, and ValueError for an unknown phase.

        profile = Profile.from_files("runs/a")
        print(profile.view("scope").root.total.host_ns)
    """

    def view(self, kind: str, options: Options | None = None, **changes: Any) -> View:
        """Arrange the nodes as a tree. `kind` is scope, op, graph or code. Keyword arguments are fields of Options."""
        return View(self, kind, Options(**(vars(options or Options()) | changes)))
