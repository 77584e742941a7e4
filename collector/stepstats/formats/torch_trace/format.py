"""The traces of torch.profiler as a format of input."""

import re
from collections.abc import Sequence
from pathlib import Path

from stepstats.errors import InputError
from stepstats.formats.files import format_suffix, read_head
from stepstats.formats.format import HEAD_BYTES, Format, OnError
from stepstats.trace.model import Trace

# A protobuf message can start with a line break and a brace too, but not go on like this.
_JSON = re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"[\w ]+"\s*:')
_KINETO_KEY = re.compile(
    rb'"(schemaVersion|deviceProperties|distributedInfo|process_labels)"'
    rb'|"cat":\s*"(cpu_op|Operator|user_annotation|python_function|cuda_runtime|[kK]ernel)"'
)


def _claims(path: Path, head: bytes) -> bool:
    return format_suffix(path) == ".json" or _JSON.match(head) is not None


def _in_folder(files: list[Path]) -> list[Path]:
    """x.json.gz beside x.json is the same trace."""
    traces = {file.name.removesuffix(".gz"): file for file in reversed(files) if _is_trace(file)}
    return list(reversed(traces.values()))


def _is_trace(file: Path) -> bool:
    """One that is empty or unreadable counts, so that it is named. Or else a rank would go missing in silence."""
    if format_suffix(file) != ".json" or file.is_dir():
        return False
    if ".pt.trace." in file.name or not file.is_file():
        return True
    try:
        head = read_head(file, HEAD_BYTES)
    except InputError:
        return True
    return not head or _KINETO_KEY.search(head) is not None


def _states_rank(path: Path) -> bool:
    return path.is_file() and b'"distributedInfo"' in read_head(path, HEAD_BYTES)


def _read(paths: Sequence[Path], _: OnError) -> Trace:
    from stepstats.formats.torch_trace.reader import read_torch_trace

    return read_torch_trace(paths[0])


PYTORCH_TRACE = Format("a PyTorch trace", _claims, _in_folder, _read, states_rank=_states_rank)
