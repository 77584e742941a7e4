"""Regenerates the list of ops that the optimizer may merge or remove, from the registry of an installed TensorFlow."""

import importlib
import json
import re
from typing import Any

from stepstats.formats.files import write_bytes
from stepstats.graph.graphdef.facts import PURE_OPS

_RESOURCE = 20
# The registry calls these stateless, but they steer execution, check, write, draw numbers, or meet other devices.
_NOT_PURE = re.compile(
    r"(Switch|Merge|Enter|Exit|NextIteration|LoopCond|ControlTrigger|DeviceIndex|FakeParam|EnsureShape|AllToAll)$"
    r"|_|Placeholder|Inplace|Debug|Copy|Xla|Collective|CrossReplica|Nccl|Relayout|Configure|Shutdown|TensorArray|Cudnn"
    r"|KMC2|Kmeans|Sdca|ParallelConcat|Prelinearize|ImmutableConst|ComputeBatchSize|Get|WindowOp|GenerateVocab"
    r"|.*(Random|Stateless|Shuffle|Sampler|TPU|Dataset|File|Session|Check|Assert|Fractional|Summary|Batch$|Unbatch|SparseCore)"
)


def is_pure(op: Any) -> bool:
    arguments = [*op.input_arg, *op.output_arg]
    return not (
        op.is_stateful
        or _NOT_PURE.match(op.name)
        or (not op.output_arg and op.name != "NoOp")
        or any(argument.is_ref or argument.type == _RESOURCE for argument in arguments)
        or any("func" in attr.type for attr in op.attr)
    )


def main() -> None:
    names = dir(importlib.import_module("tensorflow").raw_ops)
    registry = importlib.import_module("tensorflow.python.framework.op_def_registry")
    ops = [op for name in names if (op := registry.get(name)) is not None and is_pure(op)]
    table = {op.name: sorted(attr.name for attr in op.attr) for op in ops}
    write_bytes(PURE_OPS, json.dumps(table, sort_keys=True, separators=(",", ":")).encode())
    print(f"{len(table)} ops")


if __name__ == "__main__":
    main()
