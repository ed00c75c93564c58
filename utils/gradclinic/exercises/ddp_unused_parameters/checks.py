"""The exercises, in the lesson's order."""

import copy
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gradclinic.checking import Lesson, Miss, expect
from gradclinic.exercises.ddp_unused_parameters.training import (
    CLASSES,
    UNFINISHED,
    Batch,
    SegNet,
    criterion,
    differing,
    in_step,
    learnt,
    listed,
    mask_loss,
    on_ranks,
    sgd,
    shards,
    train_alone,
)

lesson = Lesson("05_ddp_unused_parameters", "DistributedDataParallel and unused parameters")

EACH_STEP = "Each batch needs cleared gradients, one backward pass through DDP, and one step."
BYPASSED = (
    "A gradient is averaged only if the forward pass went through the wrapper. Calling the "
    "network itself, or swallowing DDP's error, leaves each rank to train alone."
)


@lesson.predict(
    "ddp-step",
    "One step on two ranks",
    hints=[
        "Two things pass between the ranks: one at the wrap, and one during backward.",
        "Work out each rank's own gradient, 2·w·x², with the weight that it has after the wrap.",
        "Both ranks go on with rank 0's weight, and both step along the mean of the two gradients.",
    ],
)
def step(answer: Any) -> str:
    def one_step(rank: int, world_size: int) -> dict[str, float]:
        net = nn.Linear(1, 1, bias=False)
        nn.init.constant_(net.weight, [2.0, 5.0][rank])
        ddp = DistributedDataParallel(net)
        wrapped = net.weight.item()
        ddp(torch.tensor([rank + 1.0])).square().sum().backward()
        torch.optim.SGD(net.parameters(), lr=0.1).step()
        assert net.weight.grad is not None
        return {
            "weight after the wrap": wrapped,
            "gradient": net.weight.grad.item(),
            "weight after the step": net.weight.item(),
        }

    expect.predictions(
        answer,
        on_ranks(one_step)[1],
        {
            "weight after the wrap": "The wrap makes the ranks equal, and not by averaging.",
            "gradient": "By the time backward returns, `.grad` is no longer this rank's own. Each "
            "rank computed its share with the weight that it had after the wrap.",
            "weight after the step": "SGD takes lr times what is in `.grad` from the weight.",
        },
    )
    return "Equal weights and equal gradients give equal steps, so weights are sent only once."


@lesson.build(
    "ddp-average",
    "Average the gradients by hand",
    hints=[
        "`dist.all_reduce(tensor)` leaves the sum over all ranks in `tensor`.",
        "All-reduces are paired by their order alone, so no rank may skip one that another makes.",
        "Skip by `requires_grad`, which is the same everywhere. Where `.grad` is None, set it to "
        "`torch.zeros_like(parameter)`. Then all-reduce, and divide by `dist.get_world_size()`.",
    ],
)
def average(answer: Any) -> str:
    start = nn.Sequential(*(nn.Linear(3, 3) for _ in range(3)))
    start[1].bias.requires_grad_(False)
    for depths in (3, 3), (3, 1, 2):
        own = [copy.deepcopy(start) for _ in depths]
        wanted = copy.deepcopy(start)
        for net, depth in zip(own, depths, strict=True):
            x = torch.randn(4, 3)
            net[-depth:](x).square().sum().backward()
            (wanted[-depth:](x).square().sum() / len(depths)).backward()

        def averaged(rank: int, world_size: int, own: Any = own) -> nn.Sequential:
            answer(own[rank])
            return own[rank]

        skipped = (
            "Here some ranks had no gradient for some parameters. All-reduces are paired by their "
            "order, so a rank that skips one leaves the others waiting, or meets the wrong tensor."
        )
        none = (
            "Two things here can be None: a `.grad` that backward did not reach, and the result of "
            "`dist.all_reduce`, which leaves the sum in the tensor that it is given."
        )
        for rank, net in enumerate(on_ranks(averaged, len(depths), hang=skipped, none=none)):
            expect.unchanged({"net": net}, expect.snapshot({"net": start}), "Only `.grad` may.")
            if net[1].bias.grad is not None:
                raise Miss(
                    "a frozen parameter is given a gradient",
                    "Even a gradient of zero would let weight decay move it. Leave it None.",
                )
            got, mean = (each.get_parameter("2.weight").grad for each in (net, wanted))
            if got is not None and mean is not None and expect.agree(got, mean * len(depths)):
                raise Miss("the gradients are summed", "Divide by the number of ranks.")
            why = f"This is rank {rank} of {len(depths)}. Its `.grad` must be the mean over all."
            expect.same_gradients({"net": net}, {"net": wanted}, why)
    return "Every rank makes the same all-reduces in the same order, whatever its batch used."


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


@lesson.repair(
    "ddp-thaw",
    "Thaw the trunk",
    hints=[
        "Which parameters did DDP list when it was made? Nothing adds to that list.",
        "A wrapper holds no weights of its own, so it can be replaced, and the optimiser kept.",
        "Right after `requires_grad_(True)`, wrap again: `ddp = DDP(net)`.",
    ],
)
def thaw(answer: Any) -> str:
    start, data, moments = SegNet(embed=False), shards(5, 5), (1, 3)

    def schedule(thaw_at: int, net: SegNet, step: int) -> None:
        net.trunk.requires_grad_(step >= thaw_at)

    def train(rank: int, world_size: int) -> list[nn.Module]:
        nets: list[nn.Module] = [copy.deepcopy(start) for _ in moments]
        for net, thaw_at in zip(nets, moments, strict=True):
            answer(net, sgd(net), data[rank], thaw_at)
        return nets

    results = on_ranks(train, unfinished="A trunk that is frozen after the wrap is waited for.")
    for thaw_at, *nets in zip(moments, *results, strict=True):
        unlisted = "DDP did not list the trunk when it was made, so it has no hook on it."
        in_step(nets, BYPASSED if "head.weight" in differing(*nets) else unlisted)
        wanted = train_alone(start, data, before_step=partial(schedule, thaw_at))
        if not differing(nets[0], train_alone(start, data)):
            raise Miss("the trunk is never frozen", f"It must stay put until step {thaw_at}.")
        why = f"The trunk must learn from step {thaw_at} on, and not before. {EACH_STEP}"
        learnt(nets[0], start, wanted, why)
    return "From the step at which the trunk learns, DDP has a hook on it."


@lesson.repair(
    "ddp-probe",
    "The second network",
    hints=[
        "There are two faults. One parts the ranks' trunks, and the other their probes.",
        "The probe's backward must stop at the features. And who averages the probe's gradients?",
        "Wrap the probe in a DDP of its own, and feed that `features.detach()`.",
    ],
)
def second_network(answer: Any) -> str:
    start = nn.ModuleDict({"net": SegNet(embed=False), "probe": nn.Linear(6, 1)})
    data = shards(3, 3)

    def train(rank: int, world_size: int) -> nn.Module:
        answer(start["net"], start["probe"], sgd(start), data[rank])
        return start

    def loss(both: nn.ModuleDict, batch: Batch, cut: Any = Tensor.detach) -> Tensor:
        logits, features = both["net"](batch[0])
        error = both["probe"](cut(features)) - batch[1].mean((2, 3))
        return criterion(logits, batch[1]) + error.square().mean()

    nets = on_ranks(train, unfinished="Each wrapper needs a backward pass after each forward.")
    late = (
        "The probe's backward runs on into the trunk after DDP has finished averaging, and adds "
        "this rank's own gradient."
    )
    in_step(
        nets,
        {
            "net": BYPASSED if "net.head.weight" in differing(*nets) else late,
            "probe": "Nothing averages the probe's gradients: it has to run through a wrapper too.",
        },
    )
    leaky = train_alone(start, data, lambda both, batch: loss(both, batch, cut=lambda x: x))
    if not differing(nets[0], leaky):
        raise Miss(
            "the probe's loss trains the trunk",
            "With one backward pass for both losses the ranks agree. But the probe's gradient "
            "still flows through the features, so it changes the network that it should measure.",
        )
    learnt(nets[0], start, train_alone(start, data, loss), EACH_STEP)
    return "Each network has its own wrapper, and each loss reaches its own network alone."


@lesson.repair(
    "ddp-branch",
    "A batch with no tags",
    hints=[
        "On a rank whose batch has no tag, which parameters does the loss not reach?",
        "The features must be in the graph on every rank, even where they add nothing.",
        "Add `else: loss = loss + 0 * features.sum()`.",
    ],
)
def branch(answer: Any) -> str:
    def reference(net: nn.Module, batch: Batch) -> Tensor:
        images, masks, tags = batch
        logits, features = net(images)
        total = nn.functional.cross_entropy(features, tags, ignore_index=-1, reduction="sum")
        return criterion(logits, masks) + total / (tags >= 0).sum().clamp(min=1)

    def tags(kept: int) -> Tensor:
        drawn = torch.randint(CLASSES, (3,))
        drawn[0], drawn[kept:] = 0, -1
        return drawn

    start = SegNet()
    data = [
        [(*batch, tags(kept)) for batch, kept in zip(shard, counts, strict=True)]
        for shard, counts in zip(shards(4, 4), ((2, 3, 0, 1), (3, 0, 0, 2)), strict=True)
    ]
    for images, masks, tagged in (*data[0], *data[1]):
        got = expect.tensor(answer(*start(images), masks, tagged.clone()), "the loss", shape=())
        if got.isnan():
            raise Miss(
                "the loss is nan on a batch with no tags",
                "The mean of no terms is 0 / 0. Such a batch's loss is that of its masks alone.",
            )
        wanted = reference(start, (images, masks, tagged))
        expect.close(got, wanted, "the loss", "Keep the starter's value, with and without tags.")
        if not got.requires_grad:
            raise Miss("the graph is cut", "The loss has no graph, so nothing can learn from it.")

    def train(rank: int, world_size: int) -> nn.Module:
        ddp, optimiser = DistributedDataParallel(start), sgd(start)
        for images, masks, tagged in data[rank]:
            optimiser.zero_grad()
            answer(*ddp(images), masks, tagged).backward()
            optimiser.step()
        return start

    why = "On every batch, tagged or not, the loss must reach both `head` and `embed`."
    nets = on_ranks(train, unfinished=why, hang=why)
    in_step(nets, why)
    right = train_alone(start, data, reference)
    learnt(nets[0], start, right, "The values of the loss are right, but its gradient is not.")
    return "A rank with no tags now adds zeros to the all-reduce, where it used to add nothing."


@lesson.repair(
    "ddp-uneven",
    "Shards of unequal length",
    hints=[
        "The check's message shows where the longer rank waits. Who should have answered it?",
        "A rank that has run out of batches must keep answering the others' all-reduces.",
        "Put the whole loop, not each step, inside `with ddp.join():`.",
    ],
)
def uneven(answer: Any) -> str:
    def plain(net: nn.Module) -> torch.optim.SGD:
        return torch.optim.SGD(net.parameters(), lr=0.2)

    start = SegNet(embed=False)

    def train(data: list[list[Batch]], rank: int, world_size: int) -> nn.Module:
        answer(DistributedDataParallel(start), plain(start), data[rank])
        return start

    hang = "One rank has run out of batches, and no longer answers the other's all-reduces."
    for data in shards(2, 4), shards(3, 2):
        nets = on_ranks(partial(train, data), hang=hang)
        in_step(nets, f"All ranks must end with the weights of the last to finish. {BYPASSED}")
        shortest = min(map(len, data))
        cut = train_alone(start, [shard[:shortest] for shard in data], optimiser=plain)
        if not differing(nets[0], cut):
            raise Miss(
                "the longer shard's last batches are dropped",
                "That ends the hang, and is a fair choice elsewhere. Here every batch must count.",
            )
        by_active = train_alone(start, data, optimiser=plain, count_finished_ranks=False)
        if differing(nets[0], by_active):
            why = f"Every batch must be trained on exactly once. {EACH_STEP}"
            learnt(nets[0], start, train_alone(start, data, optimiser=plain), why)
    return "A rank that finishes early answers with zeros, and is sent the final weights."


@lesson.repair(
    "ddp-case",
    "The segmentation network",
    hints=[
        "Which parameters does DDP wait for, and which does the loss reach?",
        "`embed` must still run and must not move. That rules out two of the remedies.",
        "Call `net.embed.requires_grad_(False)` before the wrap.",
    ],
)
def case(answer: Any) -> str:
    start, data = SegNet(), shards(4, 4)

    def train(rank: int, world_size: int) -> tuple[nn.Module, Any, bool]:
        kept = answer(start, sgd(start), data[rank])
        each = kept if isinstance(kept, list | tuple) else []
        return start, kept, any(getattr(item, "requires_grad", False) for item in each)

    results = on_ranks(
        train,
        unfinished="DDP listed `embed` at the wrap, and the loss does not reach it. Detaching the "
        "features changes neither, and `static_graph` fails on an output with a graph.",
    )
    nets = [net for net, _, _ in results]
    in_step(nets, BYPASSED)
    seen: list[Tensor] = []

    def loss(net: nn.Module, batch: Batch) -> Tensor:
        seen.append(net(batch[0])[1].detach())
        return mask_loss(net, batch)

    wanted = train_alone(start, data, loss)
    decays = "A zero-weighted term gives it a gradient of zero, and then weight decay shrinks it."
    only_embed = all(name.startswith("embed") for name in differing(nets[0], wanted))
    learnt(nets[0], start, wanted, decays if only_embed else EACH_STEP)
    for rank, (_, kept, has_graph) in enumerate(results):
        batches = expect.several(kept, len(data[rank]), "the list of features")
        for got, features in zip(batches, seen[rank :: len(data)], strict=True):
            expect.close(got, features, "a batch's features", "They are the second output.")
        if has_graph:
            raise Miss("the features keep their graphs", "Detach them before you keep them.")
    return "DDP no longer waits for `embed`, the ranks agree, and `embed` is as it was."
