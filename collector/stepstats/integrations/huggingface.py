"""A callback for the Trainer of Hugging Face's transformers."""

import os
from typing import Any

from transformers import TrainerCallback

from stepstats.integrations.driver import StepDriver
from stepstats.record.collector import StepStatsCollector

__all__ = ["StepStatsCallback"]


class StepStatsCallback(TrainerCallback):  # type: ignore[misc]
    """A callback for the `Trainer` of transformers that records each update, with its micro-batches, as a step.

    `folder` and `options` are the arguments of `StepStatsCollector`.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None, **options: Any) -> None:
        self._driver = StepDriver(folder, options)

    @property
    def collector(self) -> StepStatsCollector | None:
        """Of the latest train(), in this process."""
        return self._driver.collector

    def on_train_begin(self, *_: Any, model: Any = None, **__: Any) -> None:
        self._driver.stop()  # The Trainer does not tell its callbacks when train() raises.
        self._driver.start(model)

    def on_step_begin(self, *_: Any, model: Any = None, **__: Any) -> None:
        self._driver.begin(model)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._driver.end()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._driver.stop()
