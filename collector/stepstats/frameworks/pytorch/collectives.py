"""The group and size of a collective."""

from typing import Any, NamedTuple

import torch

from stepstats import torch_private

_GROUP_ARGUMENTS = ("process_group", "group_name")


class Collective(NamedTuple):
    group: str
    ranks: list[int]
    bytes: int


def describe(
    argument_names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
) -> Collective | None:
    """Its bytes are those of the whole tensor: what an all-gather ends with, or a reduce-scatter starts from."""
    arguments = dict(zip(argument_names, args, strict=False)) | kwargs
    given = next((arguments[name] for name in _GROUP_ARGUMENTS if name in arguments), None)
    if given is None:
        return None
    group = torch_private.process_group(given)
    results = result if isinstance(result, tuple) else (result,)
    size = max(map(_bytes, (*arguments.values(), *results)))
    try:
        ranks = torch.distributed.get_process_group_ranks(group)
    except KeyError:  # It was made without torch.distributed.new_group().
        ranks = []
    return Collective(str(group.group_name), ranks, size)


def _bytes(value: Any) -> int:
    if isinstance(value, torch.Tensor):
        size: int = value.numel() * value.element_size()
        return size
    return sum(map(_bytes, value)) if isinstance(value, list) else 0
