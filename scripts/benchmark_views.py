"""A scope view of 100,000 nodes in ten steps of RunMetadata, beside tfprof's. Both are whole processes."""

import importlib.util
import json
import tempfile
from pathlib import Path

from scripts.benchmark import row
from scripts.whole_process import measure
from stepstats.protos import GraphDef, RunMetadata

NODES, STEPS = 100_000, 10
OPS = "MatMul", "BiasAdd", "Relu", "Mul", "AddV2"

TFPROF = """
import sys
from tensorflow.core.profiler import tfprof_options_pb2, tfprof_output_pb2
from tensorflow.python.util import _pywrap_tfprof as tfprof

tfprof.NewProfiler(open(sys.argv[1], "rb").read(), b"")
for step, path in enumerate(sys.argv[2:]):
    tfprof.AddStep(step, b"", open(path, "rb").read(), b"")
everything = {f"{kind}_regexes": [".*"] for kind in ("account_type", "start_name", "show_name")}
options = tfprof_options_pb2.OptionsProto(max_depth=100, step=-1, order_by="micros", output="none", **everything)
result = tfprof.Profile(b"scope", options.SerializeToString())
print(tfprof_output_pb2.GraphNodeProto.FromString(result).total_exec_micros)
"""


def write_chain(folder: Path, nodes: int = NODES, steps: int = STEPS) -> tuple[Path, list[Path]]:
    """The GraphDef of a chain, and each step's RunMetadata with what TensorFlow's executor records."""
    graph, metadata, previous = GraphDef(), RunMetadata(), ""
    records = metadata.step_stats.dev_stats.add(device="/job:localhost/replica:0/task:0/device:CPU:0").node_stats
    for index in range(nodes):
        op, size = OPS[index % len(OPS)], 4096 * (1 + index % 7)
        name = f"net/block_{index // 1000}/layer_{index // 10 % 100}/{op}_{index % 10}"
        graph.node.add(name=name, op=op, input=[previous] if previous else [])
        record = records.add(node_name=name, timeline_label=f"{name} = {op}({previous})", thread_id=1 + index % 4)
        use = record.memory.add(allocator_name="cpu", total_bytes=size, peak_bytes=size, live_bytes=size)
        use.allocation_records.add(alloc_bytes=size)
        tensor = record.output.add().tensor_description
        tensor.dtype = 1  # type: ignore[assignment]
        tensor.shape.dim.add(size=32)
        tensor.shape.dim.add(size=size // 128)
        block = tensor.allocation_description
        block.requested_bytes = block.allocated_bytes = size
        block.allocator_name, block.allocation_id = "cpu", index + 1
        previous = name

    paths, now = [folder / f"step_{step}.pb" for step in range(steps)], 1_700_000_000_000_000
    for step, path in enumerate(paths):
        for index, record in enumerate(records):
            record.all_start_micros = record.memory[0].allocation_records[0].alloc_micros = now
            record.op_end_rel_micros = micros = 3 + (index * 7 + step) % 40
            record.all_end_rel_micros = micros + 1
            now += micros + 2
        path.write_bytes(metadata.SerializeToString())
    (folder / "graph.pb").write_bytes(graph.SerializeToString())
    return folder / "graph.pb", paths


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        graph, steps = write_chain(Path(folder))
        command: list[str | Path] = ["-m", "stepstats", "view", "scope", "--graph", graph, *steps]
        load_seconds, _, _ = measure("-c", "import sys, stepstats; stepstats.load(sys.argv[1])", steps[0])
        row("load one step of 100,000 nodes", f"{load_seconds:.2f} s")
        table_seconds, table_size, _ = measure(*command)
        row("ten steps to a scope table", f"{table_seconds:.1f} s, {table_size:.0f} MB")
        seconds, size, output = measure(*command, "--json")
        row("ten steps to a whole scope view as JSON", f"{seconds:.1f} s, {size:.0f} MB")
        if importlib.util.find_spec("tensorflow") is None:
            return
        their_seconds, their_size, total = measure("-c", TFPROF, graph, *steps)
        assert json.loads(output)["total_exec_micros"] == int(total.split()[-1])
        row("  tfprof", f"{their_seconds:.1f} s, {their_size:.0f} MB")
        row("  times as fast", f"{their_seconds / seconds:.1f}", "4 or more", their_seconds >= 4 * seconds)
        row("  share of its memory", f"{size / their_size:.0%}", "a third or less", 3 * size <= their_size)


if __name__ == "__main__":
    main()
