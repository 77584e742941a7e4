"""The functions of PyTorch and of the trainers that save, compile, evaluate, generate or give rewards.

Only methods and private functions are wrapped. A program may have imported a public function before we came, and
pickle would then refuse the one that it holds.
"""

import contextlib
import functools
import logging
import sys
from collections.abc import Callable
from typing import Any

from stepstats import clock, torch_private
from stepstats.frameworks import activities
from stepstats.frameworks.pytorch.threads import Stretch, this_thread
from stepstats.patching import CallObserver, ImportWatch, Patch
from stepstats.torch_private import compiled_as
from stepstats.trace.activities import CHECKPOINT, COMPILE, EVALUATION, GENERATION, REWARD

_GENERATE = "GenerationMixin.generate"
_TRL = {"_save_checkpoint": CHECKPOINT, "_generate": GENERATION, "_calculate_rewards": REWARD}
_LIGHTNING = {
    "trainer.trainer": {"Trainer.save_checkpoint": CHECKPOINT},
    "callbacks.model_checkpoint": {"ModelCheckpoint._save_checkpoint": CHECKPOINT},
    "loops.evaluation_loop": {"_EvaluationLoop.run": EVALUATION},
    "loops.prediction_loop": {"_PredictionLoop.run": EVALUATION},
}
# By module. A name that a release lacks is passed over.
_CALLS: dict[str, dict[str, str]] = {
    torch_private.SAVING_MODULE: dict.fromkeys(torch_private.SAVING_CALLS, CHECKPOINT),
    "safetensors.torch": dict.fromkeys(("serialize_file", "_flatten", "_flatten_as_ptr"), CHECKPOINT),
    "accelerate.accelerator": {f"Accelerator.{name}": CHECKPOINT for name in ("save", "save_model", "save_state")},
    "transformers.trainer": {
        "Trainer.evaluate": EVALUATION,
        "Trainer.predict": EVALUATION,
        "Trainer._save_checkpoint": CHECKPOINT,
        "Trainer.save_model": CHECKPOINT,
    },
    "transformers.trainer_callback": {"CallbackHandler.on_save": CHECKPOINT},
    "transformers.modeling_utils": {"PreTrainedModel.save_pretrained": CHECKPOINT},
    "transformers.generation.utils": {_GENERATE: GENERATION},
    "peft.peft_model": {"PeftModel.save_pretrained": CHECKPOINT},
    **{
        f"trl.trainer.{name.lower()}_trainer": {f"{name}Trainer.{method}": part for method, part in _TRL.items()}
        for name in ("SFT", "DPO", "KTO", "Reward", "GRPO", "RLOO")
    },
    "lightning.fabric.fabric": {"Fabric.save": CHECKPOINT},
    **{
        f"{package}.{module}": calls
        for package in ("lightning.pytorch", "pytorch_lightning")
        for module, calls in _LIGHTNING.items()
    },
}


class LibraryCalls:
    """Wraps them as their modules are imported, until `remove()`."""

    def __init__(
        self, dynamo: torch_private.Dynamo, on_generate: Callable[[Any], None], on_error: Callable[[Exception], None]
    ) -> None:
        self._dynamo, self._on_generate, self._on_error = dynamo, on_generate, on_error
        self._patches: list[Patch] = []
        self._is_on, self._compiling_since = True, 0
        self._sharded_saves = _ShardedSaves()
        wanted: dict[str, Callable[[], None]] = {module: functools.partial(self._wrap, module) for module in _CALLS}
        wanted[torch_private.COMPILER_CALLBACKS_MODULE] = self._watch_compiler
        wanted[torch_private.SHARDED_SAVING_MODULE] = self._sharded_saves.attach
        self._imports = ImportWatch(wanted, on_error)

    def remove(self) -> None:
        self._is_on = False
        self._imports.remove()
        self._sharded_saves.detach()
        while self._patches:
            self._patches.pop().remove()

    def _wrap(self, module: str) -> None:
        for path, activity in _CALLS[module].items():
            *classes, name = path.split(".")
            with contextlib.suppress(AttributeError):
                owner = functools.reduce(getattr, classes, sys.modules[module])
                timed = self._timed(getattr(owner, name), activity, is_generate=path == _GENERATE)
                self._patches.append(Patch(owner, name, timed))

    def _timed(self, original: Callable[..., Any], activity: str, *, is_generate: bool) -> Callable[..., Any]:
        switch_compiler = self._dynamo.switch

        def timed(*args: Any, **kwargs: Any) -> Any:
            compiler = switch_compiler(None)
            stretch = self._begin(activity, args[0] if is_generate and args else None)
            switch_compiler(compiler)
            try:
                return original(*args, **kwargs)
            finally:
                compiler = switch_compiler(None)
                self._end(stretch)
                switch_compiler(compiler)

        self._dynamo.never_compile(timed)
        return compiled_as(original)(functools.wraps(original)(timed))

    def _begin(self, activity: str, generating: Any) -> Stretch | None:
        """One save calls another for each of its files, and only the outermost counts."""
        outer, stretch = this_thread.stretch, None
        if not self._is_on or (activity == CHECKPOINT and outer and outer.name == CHECKPOINT):
            if outer:
                outer.has_saved = True
            return None
        try:
            stretch = Stretch(activity)
            if generating is not None:
                self._on_generate(generating)
        except Exception as error:
            self._on_error(error)
        return stretch

    def _end(self, stretch: Stretch | None) -> None:
        try:
            if stretch:
                stretch.end()
        except Exception as error:
            self._on_error(error)

    def _watch_compiler(self) -> None:
        """Callbacks that are registered in the usual way would be lost at torch.compiler.reset()."""
        with contextlib.suppress(*torch_private.MISSING):
            handler, begins, ends = torch_private.compiler_callbacks()
            self._patches.append(CallObserver(handler, begins, before=self._begin_compiling))
            self._patches.append(CallObserver(handler, ends, after=self._end_compiling))

    def _begin_compiling(self, *_: object) -> None:
        self._compiling_since = clock.now()

    def _end_compiling(self, *_: object) -> None:
        since, self._compiling_since = self._compiling_since, 0
        if since:
            activities.record(COMPILE, since, in_any_thread=True)  # Backward is compiled in autograd's thread.


class _ShardedSaves(logging.Filter):
    """torch.distributed.checkpoint logs the start and end of each call. For async_save, that is what blocks."""

    def __init__(self) -> None:
        super().__init__()
        self._logger: logging.Logger | None = None

    def attach(self) -> None:
        with contextlib.suppress(*torch_private.MISSING):
            self._logger = torch_private.sharded_saving_logger()
            self._logger.addFilter(self)

    def detach(self) -> None:
        if self._logger:
            self._logger.removeFilter(self)

    def filter(self, record: logging.LogRecord) -> bool:
        with contextlib.suppress(Exception):
            said: Any = record.msg
            if said["func_name"] in ("save", "async_save"):
                if said["event"] == "start":
                    Stretch(CHECKPOINT)
                elif this_thread.stretch:
                    this_thread.stretch.end()
        return True
