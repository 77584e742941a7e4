"""TensorFlow's messages and event files as a format of input."""

import re
from collections.abc import Sequence
from pathlib import Path

from stepstats.formats.format import Format, OnError
from stepstats.trace.model import Trace

# TensorFlow's files in a folder, by name. A name belongs to the first that it matches.
_ROLES = {
    "unused": re.compile(r"(saved_model|cost_graph|partition|fingerprint|keras_metadata)|.*\.xplane\.", re.IGNORECASE),
    "graph": re.compile(r"(graph|graph_def|op_log)\.(pb|binpb|textproto|txtpb)|tfprof_log", re.IGNORECASE),
    "events": re.compile(r".*tfevents"),
    "profile": re.compile(r"profile(_[0-9]+)?(\.pb|\.pbtxt)?(\.gz)?$"),
    "steps": re.compile(
        r".*\.(pb|binpb|pbtxt|textproto|txtpb)(\.gz)?$|(run_meta|step_stats)[\w-]*(\.gz)?$", re.IGNORECASE
    ),
}


def _in_folder(files: list[Path]) -> list[Path]:
    """A profile and an event file repeat the steps that are also there as files, and so does x.pbtxt beside x.pb."""
    by_role: dict[str, dict[str, Path]] = {role: {} for role in _ROLES}
    for file in files:
        role = next((role for role, pattern in _ROLES.items() if pattern.match(file.name)), None)
        if role and not file.is_dir():
            stem = file.name.removesuffix(".gz")
            by_role[role].setdefault(stem if role == "events" else Path(stem).stem, file)
    steps = by_role["steps"] or by_role["profile"] or by_role["events"]
    return [*steps.values(), *by_role["graph"].values()] if steps else []


def _read(paths: Sequence[Path], on_error: OnError) -> Trace:
    from stepstats.formats.tensorflow.files import read_tensorflow_files

    return read_tensorflow_files(paths, on_error)


# A protobuf message has no signature to claim it by. It is what is left when no other format claims a file.
TENSORFLOW = Format("a file of TensorFlow's", lambda path, head: False, _in_folder, _read, joins_files=True)
