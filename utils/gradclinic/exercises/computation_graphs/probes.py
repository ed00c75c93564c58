"""Small networks to hand to an answer, and what can be read from them afterwards."""

import torch
from torch import Tensor, nn

from gradclinic.checking import Miss, expect


def network(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 6), nn.Tanh(), nn.Linear(6, outputs))


def outputs_of(module: nn.Module) -> list[Tensor]:
    """A list that grows by the module's output at each call."""
    outputs: list[Tensor] = []
    module.register_forward_hook(lambda _, __, output: outputs.append(output))
    return outputs


def plain_number(value: object, what: str) -> Tensor:
    if isinstance(value, Tensor) and value.requires_grad:
        raise Miss(
            f"{what} has a graph",
            "It should be a plain number. Whoever keeps this tensor keeps every node behind it.",
        )
    return torch.tensor(expect.number(value, what))


def has_gradients(module: nn.Module) -> bool:
    return any(p.grad is not None and p.grad.any() for p in module.parameters())
