"""A run that release 0.2 wrote. Users have runs like it, so never write its logs or its values again."""

import dataclasses
import gzip
import json

import pytest
from click.testing import CliRunner

from stepstats import load, summarize
from stepstats.cli import stepstats
from stepstats.formats.runlog.frames import FrameReader, decode_payloads
from stepstats.trace.table import Table
from tests.support.helpers import DATA, node_names

RUN = DATA / "format1_ranks" / "run"
VALUES = DATA / "format1_ranks" / "values.json.gz"


def plain(value):
    if isinstance(value, Table):
        return {name: column.tolist() for name, column in value.columns.items()}
    if dataclasses.is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict) or hasattr(value, "_asdict"):
        return {str(key): plain(each) for key, each in (value if isinstance(value, dict) else value._asdict()).items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    return value.hex() if isinstance(value, bytes) else value


def assert_holds(found, expected, where="traces"):
    """A later release may add columns and fields."""
    if isinstance(expected, dict):
        for key, each in expected.items():
            assert key in found, f"{where} has lost {key}"
            assert_holds(found[key], each, f"{where}.{key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), where
        for index, each in enumerate(expected):
            assert_holds(found[index], each, f"{where}[{index}]")
    else:
        assert found == expected, where


def test_it_has_every_kind_of_record_of_format_1():
    sections = decode_payloads([payload for log in RUN.iterdir() for payload in FrameReader(log).payloads()])
    assert all(len(sections[kind]) for kind in range(14))
    definitions = {next(iter(json.loads(line))) for line in sections[0].splitlines()}
    assert definitions == {"rank", "string", "node", "stack", "lesson", "capture", "program", "thread"}
    assert {json.loads(line)["kind"] for line in sections[1].splitlines()} == {
        *("message", "model", "memory_report", "parameters", "peaks", "collectives", "world_size"),
        *("gpu", "gpu_name", "compiling", "board", "closed", "gpus", "alert", "loader_workers", "unused"),
    }


def test_every_value_is_read_as_it_was():
    assert_holds(plain(load(RUN)), json.loads(gzip.decompress(VALUES.read_bytes())))


def test_the_values_are_those_of_the_job():
    """On its GPU, a product took a nanosecond for each FLOP."""
    first, dead, restarted = traces = load(RUN)
    assert [trace.process.rank for trace in traces] == [0, 1, 1]
    assert first.steps["number"].tolist() == [0, 1, 2, 3, 4, 5, 6, 7, 9]
    assert dead.steps["level"].tolist() == [0, 0, 2, 1, 1] and len(restarted.steps) == 2

    def device_times(step):
        events = first.device_events.take(first.device_events["step"] == step)
        return list(zip(node_names(first, events), (events["end"] - events["start"]).tolist(), strict=True))

    forward = [("0/aten.addmm", 2 * 8 * 16 * 24), ("2/aten.addmm", 2 * 8 * 24 * 5)]
    assert device_times(2)[:2] == device_times(3)[:2] == device_times(5) == forward  # Observed, learned, replayed.
    assert device_times(6) == [("upload", 2000), ("upload", 3000)]
    assert device_times(7) == [("layer/dot_general", 1000), ("layer/tanh", 1000)]

    summary = summarize(traces)
    assert (summary.damaged_bytes, summary.steps_by_error) == (0, {"MemoryError": 1})
    assert summary.trainable_parameters[""] == 17 * 24 + 25 * 5
    assert [(alert["kind"], alert["rank"]) for alert in summary.alerts] == [("dead process", 1)]
    assert summary.memory_reports[0]["failed_node"] == "greedy"
    assert 93 in first.samples[0].gpus["utilization"]


@pytest.mark.parametrize(
    "command",
    [
        *("summary", "view scope", "view op", "view graph", "view code", "top --once", "report -o out"),
        *(f"export --format {kind} -o out" for kind in ("perfetto", "pprof", "profile", "run-metadata", "cost-graph")),
    ],
)
def test_the_commands_open_it(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(stepstats, [*command.split(), str(RUN)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert (tmp_path / "out").stat().st_size if "-o" in command.split() else result.stdout
