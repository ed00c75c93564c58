"""Checks and hints for lesson 01."""

import copy
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gradclinic.checking import Lesson, Miss, expect
from gradclinic.graph import read_graph
from gradclinic.graph.structure import Kind

lesson = Lesson("01_computation_graphs", "Computation graphs")

Batches = list[tuple[Tensor, Tensor]]


def _network(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 6), nn.Tanh(), nn.Linear(6, outputs))


def _batches(count: int) -> Batches:
    return [(torch.randn(4, 3), torch.randn(4, 2) + 1) for _ in range(count)]


def _outputs_of(module: nn.Module) -> list[Tensor]:
    """A list that grows by the module's output at each call."""
    outputs: list[Tensor] = []
    module.register_forward_hook(lambda _, __, output: outputs.append(output))
    return outputs


def _weights(module: nn.Module) -> Tensor:
    return nn.utils.parameters_to_vector(module.parameters()).detach()


def _plain_number(value: object, what: str) -> Tensor:
    if isinstance(value, Tensor) and value.requires_grad:
        raise Miss(
            f"{what} has a graph",
            "It should be a plain number. Whoever keeps this tensor keeps every node behind it.",
        )
    return torch.tensor(expect.number(value, what))


def _has_gradients(module: nn.Module) -> bool:
    return any(p.grad is not None and p.grad.any() for p in module.parameters())


def _unpacked() -> AbstractContextManager[None]:
    return expect.naming(
        "'tuple'|got tuple|not tuple",
        "a tuple is used as a tensor",
        "`torch.autograd.grad` returns a tuple, even for one input. Take its first item.",
    )


@lesson.predict(
    "graph-leaves",
    "Find the leaves",
    hints=[
        "For each line ask: is there an operation, and does one of its inputs require a gradient?",
        "If so, it is recorded: the result requires a gradient and is no leaf. All else is a leaf.",
        "Read the line of `e` to its end. A `.grad` goes only to a leaf that requires a gradient.",
    ],
)
def leaves(answer: Any) -> str:
    a, b = torch.ones(3, requires_grad=True), torch.ones(3)
    named = {"a": a, "b": b, "c": a * b, "d": b * 2, "e": torch.ones(3, requires_grad=True) * 0.1}
    (named["c"] + named["d"] + named["e"]).sum().backward()
    expect.predictions(
        answer,
        {
            "are leaves": {name for name, t in named.items() if t.is_leaf},
            "require a gradient": {name for name, t in named.items() if t.requires_grad},
            "have a .grad": {name for name, t in named.items() if t.grad is not None},
        },
        {
            "are leaves": "A leaf is any tensor that no recorded operation produced. Which of the "
            "three multiplications are recorded?",
            "require a gradient": "A result requires a gradient as soon as one of its inputs does.",
            "have a .grad": "To get a `.grad`, a tensor has to be in both of the other lists.",
        },
    )
    return "Scaling a new parameter makes it a result, and a result gets no `.grad`."


@lesson.build(
    "graph-count",
    "Count the nodes",
    hints=[
        "Start at `tensor.grad_fn`. Each node leads on through `next_functions`; skip each `None`.",
        "Keep a set of the nodes that you have met, and a list of those still to visit.",
        "While the list has a node: pop it; if it is new, add it to the set, and its sources to "
        "the list. Return the size of the set.",
    ],
)
def count(answer: Any) -> str:
    def chain(length: int) -> Tensor:
        result = torch.randn(2, requires_grad=True)
        for _ in range(length):
            result = result.sin()
        return result

    # Longer than the lesson's example, so that its count is never right by chance.
    top, length = chain(2), int(torch.randint(6, 12, ()))
    cases = [
        (chain(length), "a chain", "Count each operation, and the `AccumulateGrad` at the end."),
        (chain(1) * torch.randn(2), "a constant input", "A `None` is not a node."),
        (chain(1) * chain(length), "two branches", "Follow every entry of `next_functions`."),
        (top.exp() * top + top, "a diamond", "A node that two paths lead to is still one node."),
        (torch.randn(2), "a tensor with no graph", "Its `grad_fn` is `None`."),
        (chain(0), "a leaf", "Its `grad_fn` is `None`."),
        (chain(5000), "a deep graph", "Every node counts, however far from the result."),
    ]
    for result, what, why in cases:
        graph = read_graph(result)
        wanted = graph.count(Kind.OPERATION) + graph.count(Kind.TRAINABLE) if result.grad_fn else 0
        with expect.naming(
            "maximum recursion depth",
            "the graph is deeper than Python's stack",
            "Recursion takes a frame for each node on a path. Keep a list of nodes to visit.",
        ):
            got = expect.number(answer(result), "the count")
        if got != wanted:
            raise Miss(
                f"the count is wrong for {what}",
                f"Expected {wanted}, and got {got:g}. {why}",
                expect.graph_of(result, {}, "Each operation and each trainable leaf is one node."),
            )
    return "Each node is met once, however many paths lead to it."


@lesson.repair(
    "graph-two-losses",
    "Two losses, one trunk",
    hints=[
        "Which nodes do both backward passes go through?",
        "The first pass frees the trunk's saved tensors. Must there be two passes at all?",
        "Call `backward()` once, on the sum of the losses.",
    ],
)
def two_losses(answer: Any) -> str:
    for rows, width in ((6, 4), (3, 7)):
        mine = {
            "trunk": _network(width, 5),
            "classifier": nn.Linear(5, 3),
            "decoder": nn.Linear(5, width),
        }
        twin = copy.deepcopy(mine)
        x, labels = torch.randn(rows, width), torch.randint(3, (rows,))
        shared = twin["trunk"](x)
        wanted = (
            F.cross_entropy(twin["classifier"](shared), labels),
            F.mse_loss(twin["decoder"](shared), x),
        )
        torch.autograd.backward(wanted)

        features = _outputs_of(mine["trunk"])
        with expect.sound_graph("Both losses lead back through the trunk."):
            returned = answer(*mine.values(), x, labels)
        if len(features) > 1:
            raise Miss(
                "the trunk runs more than once",
                "A second forward pass does give the second loss a graph of its own, but at twice "
                "the cost. One graph can serve both.",
            )
        found, right = (next(nets["trunk"].parameters()).grad for nets in (mine, twin))
        if found is not None and right is not None and expect.agree(2 * found, right):
            raise Miss(
                "the gradients are halved",
                "Two backward passes add their gradients up. The mean of the losses gives half.",
            )
        why = "Each loss must reach its own head and the trunk. `detach()` would keep one out."
        expect.same_gradients(mine, twin, why)
        if read_graph(features).saved_bytes:
            raise Miss(
                "the trunk's saved tensors are never freed",
                "The gradients are right, but the last pass retains the graph for a pass that "
                "never comes. Its activations stay for as long as anything refers to it.",
                expect.graph_of(features[0], {"trunk": mine["trunk"]}, "All this is still saved."),
            )
        for got, loss in zip(expect.several(returned, 2), wanted, strict=True):
            value = _plain_number(got, "a returned loss")
            expect.close(
                value, loss, "a returned loss", "Return each loss, in the starter's order."
            )
    return "Both gradients pass through the trunk before its saved tensors are freed."


@lesson.repair(
    "graph-chunks",
    "A batch in chunks",
    hints=[
        "What is in `.grad` when `step()` runs? There are two faults.",
        "Let the chunks' gradients add up. Then compare their sum with the gradient of a mean.",
        "Clear the gradients once, before the loop, and divide each loss by `len(chunks)`.",
    ],
)
def chunks(answer: Any) -> str:
    def stepped(start: nn.Module, batches: Batches, scale: int = 1) -> Tensor:
        twin = copy.deepcopy(start)
        x, y = (torch.cat(parts) for parts in zip(*batches, strict=True))
        gradients = torch.autograd.grad(F.mse_loss(twin(x), y), list(twin.parameters()))
        return -0.1 * scale * nn.utils.parameters_to_vector(gradients)

    def one_chunk_at_a_time(_: nn.Module, inputs: tuple[Tensor]) -> None:
        if len(inputs[0]) > 4 or (outputs and read_graph(outputs).saved_bytes):
            raise Miss(
                "several chunks' saved tensors exist at once",
                "That takes as much memory as the whole batch. Each chunk's backward pass has to "
                "free its saved tensors before the next chunk goes in.",
            )

    model = _network(3, 2)
    twin, outputs = copy.deepcopy(model), _outputs_of(model)
    model.register_forward_pre_hook(one_chunk_at_a_time)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    for call, size in enumerate((3, 2, 5)):
        batches = _batches(size)
        twin.load_state_dict(model.state_dict())
        with expect.sound_graph():
            answer(model, optimiser, batches)
        move, wanted = _weights(model) - _weights(twin), stepped(twin, batches)
        if expect.agree(move, wanted):
            continue
        numbers = f"The weights' moves:\n{expect.difference(move, wanted)}\n"
        if any(expect.agree(move * n, stepped(twin, batches[-1:])) for n in (1, size)):
            raise Miss(
                "only the last chunk counts",
                f"{numbers}`zero_grad()` drops what the earlier chunks had added to `.grad`.",
            )
        if expect.agree(move, wanted * size):
            raise Miss(
                "the step is too large",
                f"{numbers}It is {size} times too large, for {size} chunks. `.grad` holds the sum "
                "of the chunks' gradients, and the whole batch's loss is their mean.",
            )
        scale = float(move @ wanted / (wanted @ wanted))
        if not call and scale > 0 and expect.agree(move, wanted * scale):
            raise Miss(
                "the step has the right direction and the wrong size",
                f"{numbers}It is {scale:.3g} times what it should be. This batch has {size} "
                "chunks, and the whole batch's loss is the mean of theirs.",
            )
        if call:
            raise Miss(
                "a later batch's step is wrong",
                f"{numbers}The first step was right. Are its gradients still in `.grad`? This "
                f"batch also has another number of chunks: {size}.",
            )
        raise Miss("the step is wrong", f"{numbers}Take one step, after all the backward passes.")
    return "`.grad` adds the chunks up, while each chunk's graph comes and goes."


class _Tag:
    """Hung on a node. A weak reference to it tells whether that node still exists."""


@lesson.repair(
    "graph-total",
    "One epoch",
    hints=[
        "What does `total` lead to after ten batches? And who uses the graph in validation?",
        "The total needs only each loss's value. Validation needs no recording at all.",
        "Add `loss.item()`, and compute the loss inside "
        "`with torch.set_grad_enabled(optimiser is not None):`.",
    ],
)
def total(answer: Any) -> str:
    tags: list[weakref.ref[_Tag]] = []

    def tag_the_graph(_: nn.Module, __: Any, output: Any) -> None:
        # The name `loss` rightly holds the previous batch's graph until this batch's loss exists.
        if alive := sum(tag() is not None for tag in tags[:-1]):
            raise Miss(
                "old batches' graphs are kept alive",
                f"At batch {len(tags) + 1}, the graphs of {alive + 1} earlier batches still exist. "
                "A sum or a list of losses leads to every node behind each of them.",
            )
        if output.grad_fn is not None:
            tag = output.grad_fn.metadata["tag"] = _Tag()
            tags.append(weakref.ref(tag))

    model = _network(3, 2)
    twin = copy.deepcopy(model)
    model.register_forward_hook(tag_the_graph)
    optimiser, twin_optimiser = (torch.optim.SGD(m.parameters(), lr=0.1) for m in (model, twin))
    for training, size in ((True, 5), (False, 4), (True, 3)):
        batches, losses = _batches(size), []
        for x, y in batches:
            losses.append(F.mse_loss(twin(x), y))
            if training:
                twin_optimiser.zero_grad()
                losses[-1].backward()
                twin_optimiser.step()
        tags.clear()
        with expect.sound_graph("Training still needs each batch's graph."):
            mean = answer(model, batches, optimiser) if training else answer(model, batches)
        if not torch.is_grad_enabled():
            raise Miss(
                "recording is left switched off",
                "Outside a `with`, `set_grad_enabled(False)` lasts. The caller's next loss would "
                "have no graph.",
            )
        if tags and not training:
            raise Miss(
                "validation still records graphs",
                "Each batch saves its activations for a backward pass that never comes. Neither "
                "`.item()` nor `model.eval()` stops the recording.",
            )
        expect.same_values({"model": model}, {"model": twin}, "Training must go as it did before.")
        got = _plain_number(mean, "the mean loss")
        expect.close(got, torch.stack(losses).mean(), "the mean loss", "Each batch counts once.")
    return "Each graph goes with its batch, and validation builds none."


@lesson.repair(
    "graph-states",
    "How far back does the gradient reach?",
    hints=[
        "Is a state a leaf? What does backward do with the gradient of a tensor that is not?",
        "A tensor has to be asked to keep its gradient, before the backward pass.",
        "Call `state.retain_grad()` inside the loop.",
    ],
)
def states(answer: Any) -> str:
    for steps, width in ((4, 3), (2, 5)):
        cell = nn.RNNCell(2, width)
        twin = copy.deepcopy(cell)
        inputs, target = torch.randn(steps, 3, 2), torch.randn(3, width)
        history = [twin(inputs[0])]
        for x in inputs[1:]:
            history.append(twin(x, history[-1]))
        loss = F.mse_loss(history[-1], target)
        wanted = torch.autograd.grad(loss, history, retain_graph=True)
        loss.backward()

        with expect.sound_graph():
            result = answer(cell, inputs, target)
        got = expect.several(list(result) if isinstance(result, Tensor) else result, steps)
        if missing := sum(gradient is None for gradient in got):
            if missing == steps:
                raise Miss(
                    "no state keeps its gradient",
                    "A state is not a leaf, so backward passes its gradient on and drops it. "
                    "`retain_graph` does not change that, nor does asking after the pass.",
                )
            raise Miss(
                "only some states have a gradient",
                f"{missing} of the {steps} are None. Each step's state is a tensor of its own. And "
                "making one a leaf with `detach()` cuts off all the steps before it.",
            )
        for gradient, right in zip(got, wanted, strict=True):
            expect.close(gradient, right, "a state's gradient", "List them from first to last.")
        why = "The weights need one whole backward pass, and `autograd.grad` fills no `.grad`."
        expect.same_gradients({"cell": cell}, {"cell": twin}, why)
    return "The states keep a copy of what passes through them, and the graph is as it was."


@lesson.build(
    "graph-jacobian",
    "The whole Jacobian",
    hints=[
        "One backward pass gives one weighted sum of the rows. Which weights give a single row?",
        "You need a pass for each element of `y`, all through the same graph.",
        "Row `i` is `torch.autograd.grad(y[i], x, retain_graph=True)[0]`. Stack the rows.",
    ],
)
def jacobian(answer: Any) -> str:
    for inputs, outputs in ((2, 3), (4, 4), (3, 1)):
        net, x = _network(inputs, outputs), torch.randn(inputs, requires_grad=True)
        wanted = torch.autograd.functional.jacobian(net, x)
        x.grad, y = torch.ones(inputs), net(x)
        with expect.sound_graph("Every row needs the same saved tensors."), _unpacked():
            got = expect.tensor(answer(y, x))
        if x.grad is None or not torch.equal(x.grad, torch.ones(inputs)) or _has_gradients(net):
            raise Miss(
                "a `.grad` was changed",
                "`backward()` adds to the `.grad` of every leaf behind `y`, the network's weights "
                "too. `torch.autograd.grad` returns the gradient instead.",
            )
        if outputs > 1 and expect.agree(got, wanted.sum(0)):
            raise Miss(
                "the rows are added up",
                "A `v` of ones gives the sum of all the rows. One pass gives only one vector.",
            )
        if not expect.agree(got, wanted) and expect.agree(got, wanted.T):
            raise Miss("the Jacobian is transposed", "Each element of `y` should have a row.")
        expect.close(got, wanted, "the Jacobian", "Row i is the gradient of `y[i]`.")
        with expect.sound_graph("Your last pass freed the graph, and the caller still needs it."):
            y.sum().backward()
    return "It takes a pass for each output, which is why training reduces to one loss first."


@lesson.repair(
    "graph-penalty",
    "A gradient penalty",
    hints=[
        "Draw the penalty: does it have a graph? Then look at the critic's `.grad` after a call.",
        "The slopes must be recorded as they are computed, by a pass that fills no `.grad`.",
        "Get them from `torch.autograd.grad(critic(x).sum(), x, create_graph=True)`.",
    ],
)
def penalty(answer: Any) -> str:
    for rows, width, collected in ((6, 4, False), (3, 7, True)):
        critic, x = _network(width, 1), torch.randn(rows, width, requires_grad=True)
        twin = copy.deepcopy(critic)
        if collected:
            for parameter in (*critic.parameters(), *twin.parameters()):
                parameter.grad = torch.ones_like(parameter)
        (slopes,) = torch.autograd.grad(twin(x).sum(), x, create_graph=True)
        wanted = (slopes.norm(dim=1) - 1).square().mean()
        wanted.backward(inputs=list(twin.parameters()))

        with expect.sound_graph(), _unpacked():
            got = expect.tensor(answer(critic, x), "the penalty", shape=())
        expect.close(got, wanted, "the penalty", "Its value must stay as it was.")
        if not got.requires_grad:
            raise Miss(
                "the penalty has no graph",
                "Added to a loss, it is a constant, and trains nothing. `retain_graph` keeps the "
                "critic's graph, but the slopes still come out as plain numbers.",
                expect.graph_of(got, {"critic": critic}, "Nothing leads to the critic."),
            )
        if collected and not all(
            p.grad is not None and p.grad.eq(1).all() for p in critic.parameters()
        ):
            raise Miss(
                "the critic's earlier gradients are lost",
                "The caller had already collected gradients in `.grad`, and `zero_grad()` drops "
                "those too. Get the slopes from a pass that writes nothing there.",
            )
        if not collected and _has_gradients(critic):
            raise Miss(
                "computing the penalty leaves gradients in the critic",
                "`backward()` fills the `.grad` of every leaf, not only of `x`. The next step "
                "would also push the critic's scores down, which no loss asked for.",
            )
        with expect.sound_graph("The slopes' graph uses what the critic's forward pass saved."):
            got.backward()
        why = "The graph must lead to the weights. `requires_grad_()` only starts a new one."
        expect.same_gradients({"critic": critic}, {"critic": twin}, why)
    return "The slopes have a graph of their own, so the penalty can train the critic."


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


@lesson.repair(
    "graph-case",
    "The temperature",
    hints=[
        "Two tensors are computed before the loop, and each has a graph.",
        "One depends on what the optimiser changes. The other is a constant, and needs no graph.",
        "Compute `logits` under `torch.no_grad()`, and move `log_t.exp()` into the loop.",
    ],
)
def case(answer: Any) -> str:
    for classes, steps in ((4, 3), (3, 6)):
        model, x = nn.Linear(8, classes), torch.randn(200, 8)
        nn.init.normal_(model.weight)
        logits = model(x).detach()
        labels = torch.distributions.Categorical(logits=logits / 3).sample()
        path = [torch.zeros(())]
        for _ in range(steps):
            log_t = path[-1].clone().requires_grad_()
            (slope,) = torch.autograd.grad(F.cross_entropy(logits / log_t.exp(), labels), log_t)
            path.append(path[-1] - 0.5 * slope)

        before, runs = expect.snapshot({"model": model}), _outputs_of(model)
        try:
            with expect.sound_graph("Look at each tensor that is computed before the loop."):
                returned = answer(model, x, labels, steps)
        except Miss as miss:
            if expect.FREED not in miss.explanation:
                raise
            left = (
                "Backward still goes into the model, which has nothing to learn."
                if _has_gradients(model)
                else "Backward stays out of the model now. Which other branch do the steps share?"
            )
            raise Miss(miss.headline, f"{left} {miss.explanation}") from None
        got = _plain_number(returned, "the temperature")
        wanted = path[-1].exp()
        if expect.agree(got, (path[1] * steps).exp()):
            raise Miss(
                "every step uses the first temperature",
                f"Expected {wanted:.3f}, and got {got:.3f}. `retain_graph=True` ends the error, "
                "but `temperature` is never recomputed, so each step repeats the first gradient.",
            )
        if got == 1:
            raise Miss(
                "the temperature does not learn",
                "It is still 1. The loss needs a graph that leads to `log_t`, and a step after it.",
            )
        expect.close(got, wanted, "the temperature", "Return `log_t.exp()` after the last step.")
        if len(runs) > 1:
            raise Miss(
                "the model runs more than once",
                f"The temperature is right, but the model ran {len(runs)} times, for the same "
                "logits. They can stay before the loop, if they bring no graph into it.",
            )
        if _has_gradients(model):
            raise Miss(
                "backward goes through the model",
                "The temperature is right, but each step also ran the model's retained graph, and "
                "left gradients in its weights. The logits need no graph.",
            )
        expect.unchanged({"model": model}, before)
        if not all(parameter.requires_grad for parameter in model.parameters()):
            raise Miss("the model is left frozen", "Its owner may want to train it again.")
    return "What learns is computed in every step, and what is constant has no graph."
