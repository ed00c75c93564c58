"""Borrow tensors that were made on a GPU, such as a notebook's globals, and put them back."""

import torch

CPU = torch.device("cpu")


class Loans:
    def __init__(self) -> None:
        self._tensors: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._generators: dict[torch.Generator, torch.Generator] = {}

    def tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        """A leaf moves as a module's parameter does, so writes and gradients still reach it."""
        if not (tensor.is_cuda or tensor.is_mps):
            return tensor
        if not tensor.is_leaf or tensor.is_inference():
            return tensor.cpu()
        at_home = tensor.data
        self._tensors.append((tensor, at_home))
        _move(tensor, at_home.cpu())
        return tensor

    def generator(self, generator: torch.Generator) -> torch.Generator:
        if generator.device == CPU:
            return generator
        if generator not in self._generators:
            self._generators[generator] = torch.Generator().manual_seed(generator.initial_seed())
        return self._generators[generator]

    def give_back(self) -> None:
        while self._tensors:
            tensor, at_home = self._tensors.pop()
            now = tensor.data
            # Views of the tensor, and cuDNN's block of an RNN's weights, hold the old memory.
            is_alike = now.layout == torch.strided and now.dtype == at_home.dtype
            is_same = is_alike and now.equal(at_home.cpu())
            _move(tensor, at_home if is_same else now.to(at_home.device))


def _move(leaf: torch.Tensor, data: torch.Tensor) -> None:
    gradient = leaf.grad
    leaf.data = data
    if gradient is not None:
        gradient.data = gradient.data.to(data.device)
