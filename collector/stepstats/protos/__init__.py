"""Messages that are wire-compatible with TensorFlow's.

They are built from a committed descriptor set in a private pool. Generated code would tie users to
one range of protobuf runtimes, and the default pool is shared with every other library.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stepstats.protos.cost_graph_pb2 import CostGraphDef
    from stepstats.protos.event_pb2 import Event
    from stepstats.protos.graph_pb2 import AttrValue, FunctionDef, FunctionDefLibrary, GraphDef, NodeDef, OpDef
    from stepstats.protos.hlo_pb2 import HloProto
    from stepstats.protos.op_log_pb2 import CodeDef, OpLogProto
    from stepstats.protos.perfetto_pb2 import PerfettoTrace
    from stepstats.protos.pprof_pb2 import PprofProfile
    from stepstats.protos.profile_pb2 import GraphNodeProto, MultiGraphNodeProto, ProfileNode, ProfileProto
    from stepstats.protos.run_metadata_pb2 import RunMetadata
    from stepstats.protos.step_stats_pb2 import DeviceStepStats, NodeExecStats, StepStats
    from stepstats.protos.tensor_pb2 import TensorProto, TensorShapeProto
    from stepstats.protos.xplane_pb2 import XEventMetadata, XPlane, XSpace, XSpaceOutline, XStat, XStatMetadata

__all__ = [
    "AttrValue",
    "CodeDef",
    "CostGraphDef",
    "DeviceStepStats",
    "Event",
    "FunctionDef",
    "FunctionDefLibrary",
    "GraphDef",
    "GraphNodeProto",
    "HloProto",
    "MultiGraphNodeProto",
    "NodeDef",
    "NodeExecStats",
    "OpDef",
    "OpLogProto",
    "PerfettoTrace",
    "PprofProfile",
    "ProfileNode",
    "ProfileProto",
    "RunMetadata",
    "StepStats",
    "TensorProto",
    "TensorShapeProto",
    "XEventMetadata",
    "XPlane",
    "XSpace",
    "XSpaceOutline",
    "XStat",
    "XStatMetadata",
]


def _define_messages() -> None:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    def with_nested_classes(descriptor: Any) -> Any:
        """Protobuf's pure-Python runtime, which many environments select, does not attach them itself."""
        message_class = message_factory.GetMessageClass(descriptor)
        for name, nested in descriptor.nested_types_by_name.items():
            nested_class = with_nested_classes(nested)
            if not hasattr(message_class, name):
                setattr(message_class, name, nested_class)
        return message_class

    pool = descriptor_pool.DescriptorPool()
    descriptors = Path(__file__).with_name("descriptors.binpb").read_bytes()
    for file in descriptor_pb2.FileDescriptorSet.FromString(descriptors).file:
        for name, descriptor in pool.AddSerializedFile(file.SerializeToString()).message_types_by_name.items():
            message_class = with_nested_classes(descriptor)
            message_class.__module__ = __name__  # Where pickle looks for it.
            globals()[name] = message_class


_define_messages()
