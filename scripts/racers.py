"""The processes of one race. One that dies or hangs is taken out, and the others go on."""

import multiprocessing
import time
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Self

_DEATH_SECONDS = 2


class Racers:
    """Each process runs `serve(pipe, name, *arguments)`, which answers every number with a number."""

    def __init__(self, serve: Callable[..., None], names: Iterable[str], *arguments: object) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipes: dict[str, Connection] = {}
        self._processes: dict[str, BaseProcess] = {}
        self.lost: dict[str, str] = {}  # What became of each one that was taken out.
        for name in names:
            self._pipes[name], theirs = context.Pipe()
            self._processes[name] = context.Process(target=serve, args=(theirs, name, *arguments), daemon=True)
            self._processes[name].start()
            theirs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes.values():
            process.kill()
        for process in self._processes.values():
            process.join(_DEATH_SECONDS)

    @property
    def names(self) -> list[str]:
        return [name for name in self._pipes if name not in self.lost]

    def ask(self, names: Iterable[str], count: int, patience: float) -> dict[str, float]:
        """Asks these at the same time. Whoever has not answered after `patience` seconds is out."""
        asked, answers, deadline = [name for name in names if name not in self.lost], {}, time.monotonic() + patience
        for name in asked:
            try:
                self._pipes[name].send(count)
            except OSError:
                self._take_out(name, "died")
        for name in (name for name in asked if name not in self.lost):
            try:
                if self._pipes[name].poll(max(deadline - time.monotonic(), 0)):
                    answers[name] = self._pipes[name].recv()
                else:
                    self._take_out(name, "timed out")
            except (EOFError, OSError):
                self._take_out(name, "died")
        return answers

    def _take_out(self, name: str, fate: str) -> None:
        self.lost[name] = fate
        self._processes[name].kill()  # At once, so that it takes nothing from the others.
