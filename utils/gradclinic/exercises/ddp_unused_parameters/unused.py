"""Parameters that DDP waits for, and the loss does not reach."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gradclinic.checking import Miss, expect
from gradclinic.exercises.ddp_unused_parameters.averaging import lesson
from gradclinic.exercises.ddp_unused_parameters.training import (
    UNFINISHED,
    Batch,
    SegNet,
    criterion,
    in_step,
    learnt,
    listed,
    on_ranks,
    sgd,
    shards,
    train_alone,
)


@lesson.build(
    "ddp-unused",
    "List the unused parameters",
    hints=[
        "Start at `loss.grad_fn`, and follow `next_functions` with a list of nodes still to visit.",
        "Collect the `variable` of each node that has one. Skip None, and nodes already seen.",
        "Return each name in `net.named_parameters()` whose parameter requires a gradient and is "
        "not in your set. Use a set: `in` on a list of tensors would compare their values.",
    ],
)
def unused(answer: Any) -> str:
    def half(hidden: Tensor, layer: nn.Module) -> Tensor:
        return layer(hidden.detach()) + hidden.detach()

    def shared(hidden: Tensor, layer: nn.Module) -> Tensor:
        return hidden.sin() + layer(layer(hidden))

    paths: list[Callable[[Tensor, nn.Module], Tensor]] = [
        lambda hidden, layer: hidden,
        shared,
        half,
        lambda hidden, layer: hidden + 0 * layer(hidden),
        lambda hidden, layer: hidden + layer(hidden).detach(),
    ]
    for path in paths:
        net = nn.ModuleDict({name: nn.Linear(3, 3) for name in ("stem", "left", "right", "top")})
        used, other = (("left", "right"), ("right", "left"))[int(torch.randint(2, ()))]
        net[other].bias.requires_grad_(False)
        x = torch.randn(2, 3, requires_grad=path is shared)
        loss = net["top"](path(net["stem"](x), net[used])).sum()
        trainable = {name: p for name, p in net.named_parameters() if p.requires_grad}
        found = torch.autograd.grad(
            loss, list(trainable.values()), retain_graph=True, allow_unused=True
        )
        wanted = {name for name, gradient in zip(trainable, found, strict=True) if gradient is None}
        _same_names(_without_backward(answer, loss, net), wanted, loss, net)
    return "This is the walk that `find_unused_parameters` makes, but from the loss."


def _without_backward(answer: Any, loss: Tensor, net: nn.Module) -> set[str]:
    def refuse(gradient: Tensor) -> None:
        raise Miss(
            "backward is run",
            "That works on one process. Under DDP it would set off the hooks, and it frees the "
            "graph that training needs. Read the graph without running it.",
        )

    compared = expect.naming(
        "Boolean value of Tensor|size of tensor a",
        "parameters are compared by their values",
        "`==`, and `in` on a list, compare tensors element by element. To ask whether it is the "
        "same tensor, use `is`, or keep the tensors in a set.",
    )
    with loss.register_hook(refuse), compared:
        result = answer(loss, net)
    if result is None:
        raise Miss("the result is None", "Expected a list of names. Is a `return` missing?")
    iterable = isinstance(result, Iterable) and not isinstance(result, str | Tensor)
    names: list[Any] = list(result) if iterable else [None]
    if not all(isinstance(name, str) for name in names):
        raise Miss("the result has the wrong type", 'Expected names, such as ["embed.weight"].')
    return set(names)


def _same_names(got: set[str], wanted: set[str], loss: Tensor, net: nn.Module) -> None:
    if got == wanted:
        return
    parameters = dict(net.named_parameters())
    if odd := got - set(parameters):
        headline, why = "a name is not a parameter's", "Use those of `net.named_parameters()`."
    elif odd := wanted - got:
        headline, why = "an unused parameter is missing", "No path leads from the loss to these."
    elif odd := {name for name in got - wanted if parameters[name].requires_grad}:
        headline = "a parameter that the loss reaches is listed"
        why = "Follow every entry of `next_functions`, to any depth. No `.grad` is set yet."
    else:
        odd, headline = got - wanted, "a frozen parameter is listed"
        why = "DDP does not wait for a parameter that requires no gradient."
    picture = expect.graph_of(loss, dict(net.named_children()), "The graph that you were given.")
    raise Miss(headline, f"{listed(sorted(odd))}. {why}", picture)


@lesson.predict(
    "ddp-which-loss",
    "Which losses raise",
    hints=[
        "For each loss, ask whether a path leads back from it to `head`, and one to `embed`.",
        "DDP waits for a gradient to arrive. It never looks at the gradient's values.",
        "Multiplying and indexing are in the graph. What is detached, or an integer, is not.",
    ],
)
def which_loss(answer: Any) -> str:
    losses: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
        "a": lambda logits, features: features.sum(),
        "b": lambda logits, features: logits.sum() + features[0, 0],
        "c": lambda logits, features: logits.sum() + features.argmax(),
        "d": lambda logits, features: logits.sum() + 0 * features.sum(),
        "e": lambda logits, features: logits.sum() * features.sum().item(),
    }

    def raises(loss: Callable[[Tensor, Tensor], Tensor]) -> bool:
        ddp = DistributedDataParallel(SegNet())
        try:
            for _ in range(2):
                loss(*ddp(torch.randn(2, 3, 4, 4))).backward()
        except RuntimeError as error:
            return UNFINISHED in str(error)
        return False

    [truth] = on_ranks(lambda rank, size: {key: raises(loss) for key, loss in losses.items()}, 1)
    expect.predictions(
        answer,
        truth,
        {
            "a": "The network has two branches. Does this loss reach the parameters of both?",
            "b": "A gradient arrives for a whole parameter, or not at all.",
            "c": "Does the result of `argmax` have a `grad_fn`?",
            "d": "Is a gradient of zero the same as no gradient?",
            "e": "The value of the loss depends on the features. Does its graph?",
        },
    )
    return "What counts is a path in the graph, not whether the value matters."


@lesson.repair(
    "ddp-freeze",
    "Freeze some layers",
    hints=[
        "When does DDP decide which parameters it will wait for?",
        "It looks at `requires_grad` once, in its constructor.",
        "Move the loop above the line that wraps.",
    ],
)
def freeze(answer: Any) -> str:
    start, data = SegNet(), shards(3, 3)
    choices: list[list[str]] = [["trunk"], ["embed", "trunk"], []]

    def loss(net: nn.Module, batch: Batch) -> Tensor:
        logits, features = net(batch[0])
        return criterion(logits, batch[1]) + features.square().mean()

    def train(rank: int, world_size: int) -> list[nn.Module] | tuple[str, str]:
        nets: list[nn.Module] = []
        for frozen in choices:
            nets.append(copy.deepcopy(start))
            ddp = answer(nets[-1], list(frozen))
            if not isinstance(ddp, DistributedDataParallel):
                return "the result is not wrapped", f"Expected a DDP, got {type(ddp).__name__}."
            if ddp.find_unused_parameters or ddp.static_graph:
                return "DDP is told to look for unused parameters", (
                    "That can end the error, but a layer that DDP has listed keeps its place in a "
                    "bucket and is sent at every step. You know which they are: tell DDP in time."
                )
            for layer in map(nets[-1].get_submodule, frozen):
                if hasattr(layer, "requires_grad") and next(layer.parameters()).requires_grad:
                    return "the layers are not frozen", (
                        "Assigning to a module's `requires_grad` makes an attribute that nothing "
                        "reads. The method `requires_grad_(False)` reaches its parameters."
                    )
            optimiser = sgd(nets[-1])
            for batch in data[rank]:
                optimiser.zero_grad()
                loss(ddp, batch).backward()
                optimiser.step()
        return nets

    results = on_ranks(train, unfinished="DDP listed the layers while they were still trainable.")
    if isinstance(results[0], tuple):
        raise Miss(*results[0])
    for frozen, *nets in zip(choices, *results, strict=True):
        in_step(nets, "A layer that was frozen at the wrap is never averaged.")
        wanted = copy.deepcopy(start)
        for name in frozen:
            wanted.get_submodule(name).requires_grad_(False)
        why = f"With frozen={frozen}, just those layers must stay as they are."
        learnt(nets[0], start, train_alone(wanted, data, loss), why)
    return "DDP never lists the frozen layers, so it neither waits for them nor sends them."
