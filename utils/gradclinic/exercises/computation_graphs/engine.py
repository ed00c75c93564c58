"""The backward pass, written by hand."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradclinic.checking import Miss, expect
from gradclinic.exercises.computation_graphs.reading import lesson

_Formula = Callable[[Tensor, Tensor], Tensor]


def _diamonds(a: Tensor, b: Tensor) -> Tensor:
    # The long arm is now on the left and now on the right, so no lucky order of visits works.
    top = (a * b).tanh()
    middle = (top.sin().cos() * top).sigmoid()
    return (middle * middle.exp().sin()).sum()


def _shared_gradient(a: Tensor, b: Tensor) -> Tensor:
    p, q, r, s = a.sin(), b.cos(), a.cos(), b.sin()
    return ((p + q).tanh() * (p * q).cos() + (r * s).cos() * (r + s).tanh() + p * p).sum()


_FORMULAS: list[tuple[_Formula, str]] = [
    (
        lambda a, b: (a.sin() * b.detach().exp()).sum(),
        "This graph is a chain. Start from a gradient of 1, and call the `AccumulateGrad` too. A "
        "node with one input returns a tensor, not a tuple: `zip` would take it apart.",
    ),
    (lambda a, b: (a @ b.tanh()).mean(), "Each of a node's gradients goes to its own source."),
    (_diamonds, "In a diamond, a node must wait for all its gradients, and get their sum."),
    (
        _shared_gradient,
        "An addition hands one tensor to both its inputs, so `+=` on one can change another.",
    ),
]


@lesson.build(
    "graph-engine",
    "Backward by hand",
    hints=[
        "There are two jobs: put the nodes in a safe order, then pass the gradients along.",
        "A node may run once every node that uses it has. Until then, add up what arrives for it "
        "in a dict. `torch.no_grad()` keeps all this from being recorded.",
        "Visit depth first, and append each node after its sources. Go through that list in "
        "reverse, zipping each node's outputs with its `next_functions`.",
    ],
)
def engine(answer: Any) -> str:
    def no_engine(_: Any) -> None:
        # Only the engine runs hooks. It passes on any error from one, even a Miss.
        raise Miss(
            "PyTorch's engine did the work",
            "`backward()` or `autograd.grad` ran. Call the nodes yourself, as in `node(gradient)`.",
        )

    # A node reads its saved tensors each time that it runs, and an unpack hook hears of it.
    reads: list[int] = []

    def read(saved: Tensor) -> Tensor:
        reads.append(1)
        return saved

    for formula, why in _FORMULAS:
        mine = {name: torch.randn(3, 3, requires_grad=True) for name in "ab"}
        twin = copy.deepcopy(mine)
        mine["b"].grad, twin["b"].grad = torch.ones(3, 3), torch.ones(3, 3)
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, read):
            loss, twin_loss = formula(*mine.values()), formula(*twin.values())
        reads.clear()
        twin_loss.backward()
        enough = len(reads)
        reads.clear()
        for tensor in (loss, *mine.values()):
            tensor.register_hook(no_engine)
        answer(loss)
        try:
            expect.same_gradients(mine, twin, f"{why} If a leaf has a `.grad` already, add to it.")
        except Miss as miss:
            picture = expect.graph_of(
                formula(*twin.values()), twin, "The graph that you were given."
            )
            raise Miss(miss.headline, miss.explanation, picture) from None
        if len(reads) > enough:
            raise Miss(
                "a node runs more than once",
                "The gradients are right, but each path was followed on its own. Every diamond "
                "doubles the paths: after thirty residual blocks there are a billion.",
            )
        if any(leaf.grad is not None and leaf.grad.requires_grad for leaf in mine.values()):
            raise Miss(
                "the gradients have graphs of their own",
                "Your backward pass was itself recorded, as with `create_graph=True`.",
            )
    return "That is the engine's whole job: an order, a sum at each node, and one call."
