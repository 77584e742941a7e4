"""Nothing that we write may replace what it was made from."""

import os
from collections.abc import Iterable
from pathlib import Path

from stepstats.errors import InputError
from stepstats.formats.inputs import AnyPath, Source
from stepstats.formats.runlog.coordination import SAMPLES_SUFFIX
from stepstats.formats.runlog.frames import SUFFIX


def spare_inputs(output: Path, inputs: Iterable[Source | AnyPath | None]) -> None:
    """Refuses an output that is one of the inputs under any name, or that is named like a file of a run."""
    files = (path for each in inputs if each for path in (each.paths if isinstance(each, Source) else [each]))
    is_input = os.path.exists(output) and any(os.path.exists(file) and output.samefile(file) for file in files)
    if is_input or output.suffix in (SUFFIX, SAMPLES_SUFFIX):
        raise InputError(f"{output}: refusing to write over an input or a run log")
