"""tfprof's model of a run, node by node, and its four views."""

from collector.analysis.profile.figures import Figures
from collector.analysis.profile.model import Node, Profile
from collector.analysis.profile.options import Options
from collector.analysis.profile.runs import Runs
from collector.analysis.profile.saving import to_profile_proto
from collector.analysis.profile.views import Entry, View

__all__ = ["Entry", "Figures", "Node", "Options", "Profile", "Runs", "View", "to_profile_proto"]
