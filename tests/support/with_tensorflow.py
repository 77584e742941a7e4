"""TensorFlow's own parser, timeline and tfprof, on our export. test_real_libraries.py runs this."""

import json
import sys

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import descriptor_pb2
from tensorflow.python.client import timeline

from stepstats import StepStatsCollector, protos, summarize
from tests.standins.cupy import make_cupy
from tests.standins.gpu import COPY, Gpu
from tests.support.helpers import MS, spin


def check_schema(ours, theirs, seen):
    def layout(descriptor):
        message = descriptor_pb2.DescriptorProto()
        descriptor.CopyToProto(message)
        return {(f.number, f.name, f.type, f.label, f.HasField("oneof_index")) for f in message.field}

    seen.add(ours.full_name)
    assert layout(ours) == layout(theirs), ours.full_name
    for field in ours.fields:
        other = theirs.fields_by_name[field.name]
        if field.enum_type:
            assert {(v.name, v.number) for v in field.enum_type.values} == {
                (v.name, v.number) for v in other.enum_type.values
            }
        if field.message_type and field.message_type.full_name not in seen:
            check_schema(field.message_type, other.message_type, seen)


def record():
    gpu = Gpu()
    sys.modules["cupy"] = make_cupy(gpu)
    with StepStatsCollector(level="ops") as stats, stats.step():
        with stats.node("input", "Copy") as source:
            kept = source.output(np.ones((256, 256), np.float32))
            gpu.transfer(COPY, kept.nbytes, 30_000)
        with stats.node("net"):
            spin(MS)
            for _ in range(2):
                with stats.node("matmul", "MatMul", inputs=[source]):
                    spin(MS)
                    gpu.kernel("gemm", 400_000)
                    gpu.kernel("reduce", 25_000, stream=9)
        stats.save("/job:localhost/replica:0/task:0/device:CPU:0", saved := their_record())
    assert saved.SerializeToString() in stats.finalize().SerializeToString()
    return stats


def their_record():
    entry = tf.compat.v1.RunMetadata().step_stats.dev_stats.add()
    return entry.node_stats.add(node_name="saved", all_start_micros=5, op_end_rel_micros=9, all_end_rel_micros=9)


def check_timeline(metadata, nodes):
    trace = json.loads(timeline.Timeline(metadata.step_stats).generate_chrome_trace_format(show_memory=True))
    rows = {event["pid"]: event["args"]["name"] for event in trace["traceEvents"] if event["ph"] == "M"}

    def drawn(name, row):
        slices = [event for event in trace["traceEvents"] if event["ph"] == "X" and event["args"]["name"] == name]
        return sum(event["dur"] for event in slices if row in rows[event["pid"]])

    assert drawn("net/matmul", "/stream:all") * 1000 == nodes["net/matmul"].gpu_ns == 850_000
    assert drawn("input", "/memcpy") == 30
    for name, node in nodes.items():
        assert drawn(name, "/job:") == pytest.approx(node.host_ns / 1000, abs=2)


def check_tfprof(metadata, nodes):
    profiler = tf.compat.v1.profiler.Profiler(tf.Graph())
    profiler.add_step(0, metadata)
    everything = {f"{kind}_regexes": [".*"] for kind in ("account_type", "start_name", "show_name")}
    root = profiler.profile_name_scope(everything | {"output": "none"})
    scopes = {child.name: child for child in root.children}

    assert set(scopes) == {"input", "net", "saved"}, root
    assert scopes["net"].total_accelerator_exec_micros == root.total_accelerator_exec_micros == 850
    for name, scope in scopes.items():
        assert scope.total_cpu_exec_micros == pytest.approx(nodes[name].host_ns / 1000, abs=2)
    assert scopes["net"].children[0].run_count == 2
    assert scopes["input"].output_bytes == 256 * 256 * 4


def check_pytorch_step():
    """tfprof takes a PyTorch step's graph, op log and times."""
    import torch
    from tensorflow.core.profiler import tfprof_log_pb2
    from tensorflow.python.util import _pywrap_tfprof as tfprof

    from tests.frameworks.models import PRODUCTS, Net, record, trainer

    check_schema(protos.OpLogProto.DESCRIPTOR, tfprof_log_pb2.OpLogProto.DESCRIPTOR, set())
    stats = record(trainer(model := Net()))
    graph, log = stats.graph().SerializeToString(), stats.op_log().SerializeToString()
    profiler = tf.compat.v1.profiler.Profiler(tf.Graph())
    tfprof.AddStep(0, graph, stats.run_metadata(2).SerializeToString(), log)
    everything = {f"{kind}_regexes": [".*"] for kind in ("account_type", "start_name", "show_name")}
    root = profiler.profile_name_scope(everything | {"output": "none", "max_depth": 9})
    assert root.total_float_ops == 3 * sum(PRODUCTS.values())
    trainable = profiler.profile_name_scope(everything | {"output": "none", "account_type_regexes": ["_trainable_.*"]})
    assert trainable.total_parameters == torch.nn.utils.parameters_to_vector(model.parameters()).numel()
    head = next(child for child in root.children if child.name == "head")
    assert head.total_cpu_exec_micros > 0 and head.total_requested_bytes > 0


def main():
    check_schema(protos.RunMetadata.DESCRIPTOR, tf.compat.v1.RunMetadata.DESCRIPTOR, set())
    stats = record()
    nodes = {node.name: node for node in summarize(stats.trace()).nodes}
    metadata = tf.compat.v1.RunMetadata.FromString(stats.run_metadata().SerializeToString())
    assert {node.name: node.compute_cost for node in metadata.cost_graph.node}["net/matmul"] == 850
    check_tfprof(metadata, nodes)
    check_timeline(metadata, nodes)
