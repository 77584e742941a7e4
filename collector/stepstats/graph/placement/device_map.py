"""A Hugging Face `device_map`. Unlike a pipeline it cannot copy a weight, so layers that share one share a device."""

from collections import defaultdict
from collections.abc import Sequence

from stepstats.graph.partition.devices import group_numbers
from stepstats.graph.placement.chain import Chain
from stepstats.graph.placement.layers import ModelLayers
from stepstats.trace.devices import split_device_name
from stepstats.trace.naming import ancestry


def tied_layers(model: ModelLayers) -> list[int]:
    """For each layer, the first of those that it has to be with."""
    return group_numbers(len(model.chain.layers), model.ties)


def with_ties(chain: Chain, leaders: Sequence[int]) -> Chain:
    """The memory of each tied layer is moved to its leader. Times stay: they only choose among splits that fit."""
    layers = list(chain.layers)
    for index, leader in enumerate(leaders):
        if leader != index:
            moved, layers[index] = layers[index], layers[index]._replace(activations=0, temporaries=0)
            layers[leader] = layers[leader]._replace(
                activations=layers[leader].activations + moved.activations + moved.input_bytes,
                temporaries=max(layers[leader].temporaries, moved.temporaries),
            )
    weights = [each._replace(layers=tuple(sorted({leaders[layer] for layer in each.layers}))) for each in chain.weights]
    return chain._replace(layers=layers, weights=weights)


def to_device_map(model: ModelLayers, devices: Sequence[str]) -> tuple[dict[str, int | str], list[str]]:
    """Return the shortest device map for the layers' `devices`, and the modules whose own tensors it cannot name.

    No key lies inside another, since Accelerate would put all of the outer one on its device first.
    """
    within: defaultdict[str, set[str]] = defaultdict(set)  # The devices in use in each module, or deeper.
    tensors = ((module, set(layers.values())) for module, layers in model.tensor_layers.items())
    for module, layers in (*model.module_layers.items(), *tensors):
        for each in ("", *ancestry(module)):
            within[each].update(devices[layer] for layer in layers)

    keys, unnamed = {}, []
    for module, used in within.items():
        if len(used) > 1:
            for name, layer in model.tensor_layers.get(module, {}).items():
                if name:
                    keys[f"{module}/{name}".lstrip("/")] = devices[layer]
                else:
                    unnamed.append(module.replace("/", "."))
        elif not module or len(within[module.rpartition("/")[0]]) > 1:
            [keys[module]] = used
    return {key.replace("/", "."): _as_torch_device(device) for key, device in keys.items()}, unnamed


def _as_torch_device(name: str) -> int | str:
    if name.isdecimal():
        return int(name)
    if (spec := split_device_name(name)) is None or spec.rest or not spec.number.isdecimal():
        return name
    if spec.type.upper() in ("GPU", "CUDA"):
        return int(spec.number)
    return "cpu" if spec.type == "CPU" else name
