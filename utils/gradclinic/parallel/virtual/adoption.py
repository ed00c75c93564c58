"""The one leniency: DataParallel accepts a module that was never moved to a GPU.

Such a module was written for the CPU, and so was the code around it. Its parameters and outputs
are *adopted*: they count as being on the first GPU, and may still meet CPU tensors. Inside the
replicas nothing is lenient.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from gradclinic.parallel.virtual import torch_internals
from gradclinic.parallel.virtual.machine import CPU, machine
from gradclinic.parallel.virtual.mixing import tensors_in
from gradclinic.parallel.virtual.patches import Patches
from gradclinic.parallel.virtual.places import Place, label, place_of, was_moved
from gradclinic.parallel.virtual.torch_internals import leaves, unseen

Real = Callable[..., Any]


def install(patches: Patches) -> None:
    patches.wrap("torch.nn.DataParallel.forward", _forward)
    patches.wrap(torch_internals.REPLICATE_TENSORS, _replicate_tensors)


def _adopt(tensors: Iterable[torch.Tensor], device: Any) -> None:
    place = Place(machine.gpu(device), adopted=True)
    with unseen():
        for tensor in tensors:
            if tensor.device != machine.memory:
                tensor.data = tensor.data.to(machine.memory)
            label(tensor, place)


def _forward(real: Real, wrapper: nn.DataParallel, /, *inputs: Any, **kwargs: Any) -> Any:
    state = [*wrapper.module.parameters(), *wrapper.module.buffers()]
    if not wrapper.device_ids or any(map(was_moved, state)):
        return real(wrapper, *inputs, **kwargs)
    if any(map(was_moved, tensors_in(leaves((inputs, kwargs))))):
        _adopt(state, wrapper.device_ids[0])
        return real(wrapper, *inputs, **kwargs)
    # Beside one real GPU too, these tensors must stay where the CPU tensors can reach them.
    memory, machine.memory = machine.memory, CPU
    try:
        _adopt(state, wrapper.device_ids[0])
        result = real(wrapper, *inputs, **kwargs)
    finally:
        machine.memory = memory
    for output in tensors_in(leaves(result)):
        if place := place_of(output):
            label(output, Place(place.index, adopted=True))
    return result


def _replicate_tensors(
    real: Real, tensors: Sequence[torch.Tensor], devices: Sequence[Any], *args: Any, **kwargs: Any
) -> Any:
    """For those who call `replicate` themselves."""
    if not any(map(place_of, tensors)):
        _adopt(tensors, devices[0])
    return real(tensors, devices, *args, **kwargs)
