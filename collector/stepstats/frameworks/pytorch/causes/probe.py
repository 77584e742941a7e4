"""What looks for one kind of cause."""

from typing import Any

from stepstats.frameworks.host import Host, Step
from stepstats.frameworks.pytorch.events import Event


class Probe:
    """It hears nothing of light steps, so it adds nothing to their cost."""

    def __init__(self, host: Host) -> None:
        self._host = host

    def begin_step(self, step: Step) -> None:
        pass

    def enter(self, event: Event, subject: Any, step: Step) -> None:
        pass

    def leave(self, event: Event, step: Step) -> None:
        pass

    def end_step(self, step: Step, *, has_failed: bool) -> None:
        """A step that began as a light one also comes here if it turned out to be long or to fail."""

    def close(self) -> None:
        pass
