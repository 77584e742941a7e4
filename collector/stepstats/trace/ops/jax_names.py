"""The node and the phase of an instruction, from the name that JAX gave it."""

import re

from stepstats.trace.model import NodeInfo, Phase

NO_SCOPE = "(no scope)"

_TRANSFORM = re.compile(r"\b(?:jvp|transpose|vmap|p?jit|pmap|shard_map|remat)\(((?:[^()]|\([^()]*\))*)\)")
_CONTROL_FLOW = re.compile(
    r"/(?:while/(?:body|cond)|cond/branch_\d+_fun|closed_call|checkpoint|rematted_computation|shard_map|)(?=/)"
)
_REPEATED_BY_REMAT = re.compile(r"^([^/]*)(/.+)\2(?=/checkpoint/)")


def scope_of(op_name: str) -> NodeInfo:
    """Turn "jit(update)/transpose(jvp(Net))/dense/dot_general" into the node "Net/dense/dot_general" in backward."""
    op_name = re.split(r";p?(?:jit|map)\(", op_name)[0]  # XLA joins the names of instructions that it merges.
    phase = Phase.OTHER
    if "rematted_computation" in op_name:
        phase = Phase.RECOMPUTE
    elif "transpose(" in op_name:
        phase = Phase.BACKWARD
    elif "jvp(" in op_name:
        phase = Phase.FORWARD
    plain, unwrapped = op_name.replace("/jit(main)", ""), 1
    while unwrapped:
        plain, unwrapped = _TRANSFORM.subn(r"\1", plain)
    *scopes, op = _CONTROL_FLOW.sub("", _REPEATED_BY_REMAT.sub(r"\1\2", plain)).split("/")
    function = scopes.pop(0) if scopes and op_name.startswith(("jit(", "pjit(", "pmap(")) else NO_SCOPE
    path = "/".join(scopes)
    return NodeInfo(f"{path or function}/{op}", op, within="", phase=phase, modules=(path,) if path else ())
