"""Regenerates collector/stepstats/graph/partition/ops.json.gz from TensorFlow's registries of ops and kernels.

It needs the `tensorflow` package, because `tensorflow-cpu` lacks the GPU's kernels. It needs no GPU.
"""

import gzip
import importlib
import json
from collections import defaultdict
from typing import Any

from stepstats.graph.partition.signatures import TABLE

DEVICE_TYPES = ("CPU", "GPU", "DEFAULT")


def describe(op: Any, kernels: list[Any]) -> dict[str, Any]:
    def arguments(declared: Any) -> list[Any]:
        return [
            (each.name, each.type, each.type_attr or each.type_list_attr, each.number_attr, each.is_ref)
            for each in declared
        ]

    defaults = {
        attr.name: [attr.default_value.type] if attr.type == "type" else list(attr.default_value.list.type)
        for attr in op.attr
        if attr.HasField("default_value") and attr.type in ("type", "list(type)")
    }
    counted = {each.number_attr for each in (*op.input_arg, *op.output_arg)}
    defaults |= {a.name: [a.default_value.i] for a in op.attr if a.name in counted and a.HasField("default_value")}
    by_device: defaultdict[str, list[Any]] = defaultdict(list)
    for kernel in sorted(kernels, key=lambda kernel: (-kernel.priority, str(kernel))):
        allowed = {each.name: sorted(each.allowed_values.list.type) for each in kernel.constraint}
        by_device[kernel.device_type].append((allowed, sorted(kernel.host_memory_arg)))
    return {"in": arguments(op.input_arg), "out": arguments(op.output_arg), "defaults": defaults, "kernels": by_device}


def main() -> None:
    if not importlib.import_module("tensorflow").test.is_built_with_cuda():
        raise SystemExit("this TensorFlow has no GPU kernels: install `tensorflow`, not `tensorflow-cpu`")
    registry = importlib.import_module("tensorflow.python.framework.op_def_registry")
    kernels = defaultdict(list)
    for kernel in importlib.import_module("tensorflow.python.framework.kernels").get_all_registered_kernels().kernel:
        if kernel.device_type in DEVICE_TYPES and not kernel.label:
            kernels[kernel.op].append(kernel)
    names = {*kernels, *dir(importlib.import_module("tensorflow").raw_ops)}
    table = {name: describe(op, kernels[name]) for name in names if (op := registry.get(name)) is not None}
    TABLE.write_bytes(gzip.compress(json.dumps(table, sort_keys=True, separators=(",", ":")).encode(), mtime=0))
    print(f"{len(table)} ops, {TABLE.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
