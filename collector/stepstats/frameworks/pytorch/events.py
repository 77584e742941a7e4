"""The calls of a PyTorch program that we hear of."""

from typing import Any, Protocol

from stepstats.trace.model import Phase

FAILED = object()


class Event:
    """A kind of call, which has a subject. Not an Enum, whose members take three times as long to look up."""

    def __init__(self, phase: Phase | None = None) -> None:
        self.phase = phase
        self.simple_phase = phase if phase in (Phase.FORWARD, Phase.BACKWARD) else None  # If timing it is enough.


LOADER = Event(Phase.INPUT)  # A DataLoader is starting its workers. The loader.
BATCH = Event(Phase.INPUT)  # Its iterator.
FORWARD = Event(Phase.FORWARD)  # The outermost module that is being called.
BACKWARD = Event(Phase.BACKWARD)  # The tensors, or the edges of the graph, that it starts from.
OPTIMIZER = Event(Phase.OPTIMIZER)  # The optimizer, and whether it has a closure.
COMPILED = Event()  # A graph of Inductor's, and its list of inputs.
CAPTURE_BEGIN, CAPTURE_END, REPLAY = Event(), Event(), Event()  # A CUDAGraph.


class Listener(Protocol):
    def enter(self, event: Event, subject: Any) -> None: ...

    def leave(self, event: Event, subject: Any, result: Any) -> None:
        """`result` is FAILED if the call raised."""

    def on_error(self, error: Exception) -> None: ...

    def on_missing(self, feature: str, error: Exception) -> None: ...
