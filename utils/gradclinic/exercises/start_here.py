"""The check and hints for lesson 00."""

from typing import Any

import torch

from gradclinic.checking import Lesson, Miss, expect

lesson = Lesson("00_start_here", "Start here")


@lesson.repair(
    "start-cut",
    "Reconnect the offset",
    hints=[
        "In the picture, `b` has no path to the result. Look at how `line` uses `b`.",
        "`.item()` turns a tensor into a plain number, and autograd cannot follow a number.",
        "Add the tensor `b` itself.",
    ],
)
def cut(answer: Any) -> str:
    for size in (3, 5):
        x, (w, b) = torch.randn(size), (torch.randn((), requires_grad=True) for _ in range(2))
        y = expect.tensor(answer(x, w, b), shape=x.shape)
        expect.close(y, w * x + b, "the result", "It should be `w * x + b`.")
        if y.requires_grad and torch.autograd.grad(y.sum(), b, allow_unused=True)[0] is None:
            raise Miss(
                "`b` gets no gradient",
                "The values are right, but no path leads from `b` to the result, so `b` would "
                "never learn.",
                expect.graph_of(answer(x, w, b), {"x": x, "w": w, "b": b}),
            )
        expect.behaves_like(answer, lambda x, w, b: w * x + b, x=x, w=w, b=b)
    return "Both `w` and `b` now have a path to the result, so both get a gradient."
