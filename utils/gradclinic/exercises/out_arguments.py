"""Checks and hints for lesson 07."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gradclinic.checking import Lesson, Miss, expect

lesson = Lesson("07_out_arguments", "`out=` arguments, and choosing without a gradient")

REFUSED = "don't support automatic differentiation"


@contextmanager
def _no_refusal(why: str) -> Iterator[None]:
    with expect.naming(REFUSED, "`out=` meets a tensor that needs a gradient", why):
        yield
    if not torch.is_grad_enabled():
        raise Miss(
            "the recording is left switched off",
            "Nothing after your function could train. A `with` block switches it back on.",
        )


def _leaf(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def _require_a_graph(result: Tensor, why: str) -> None:
    if not result.requires_grad:
        raise Miss("the graph is cut", f"The error is gone, but the result has no graph. {why}")
    if result.grad_fn is None:
        raise Miss(
            "the result is a new leaf",
            f"`requires_grad_()` starts a new graph there, and no gradient gets past it. {why}",
        )


def _require_an_unrecorded_search(answer: Any, *arguments: Any) -> None:
    """The last indexing may save an argument itself. Only a search saves what it has computed."""
    given = {a.untyped_storage().data_ptr() for a in arguments if isinstance(a, Tensor)}
    computed = []

    def note(saved: Tensor) -> None:
        if saved.requires_grad and saved.untyped_storage().data_ptr() not in given:
            computed.append(saved.nbytes)

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):
        answer(*arguments)
    if computed:
        raise Miss(
            "the search is recorded",
            f"The gradients are right, but the search saved {sum(computed):,} bytes for a backward "
            "pass that never goes there. It only leads to indices, so it can run under `no_grad`.",
        )


@lesson.predict(
    "out-raises",
    "Which calls raise?",
    hints=[
        "Hold each call against the three conditions above. It raises if all of them hold.",
        "The `out` tensor counts as an argument, and a layer's weights require gradients.",
        "`eval()` does not stop the recording. `topk` returns floats as well as integers.",
    ],
)
def raises(answer: Any) -> str:
    w, data, layer = _leaf(3), torch.randn(3), nn.Linear(3, 3).eval()
    calls: dict[str, Callable[[], object]] = {
        "add": lambda: torch.add(data, w, out=torch.empty(3)),
        "into w": lambda: torch.add(data, data, out=w),
        "no_grad": torch.no_grad()(lambda: torch.add(data, w, out=torch.empty(3))),
        "eval": lambda: torch.tanh(layer(data), out=torch.empty(3)),
        "compare": lambda: torch.gt(w, 0, out=torch.empty(3, dtype=torch.bool)),
        "topk": lambda: torch.topk(w, 2, out=(torch.empty(2), torch.empty(2, dtype=torch.long))),
    }

    def refused(call: Callable[[], object]) -> bool:
        try:
            call()
        except RuntimeError:
            return True
        return False

    expect.predictions(
        answer,
        {key: refused(call) for key, call in calls.items()},
        {
            "add": "How many of the inputs have to require a gradient?",
            "into w": "Look at the second condition again: is it only about the inputs?",
            "no_grad": "Is there a graph to cut, while nothing is being recorded?",
            "eval": "Does `layer(data)` require a gradient? What does `eval()` switch?",
            "compare": "What dtype does a comparison return, and can that have a gradient?",
            "topk": "`topk` has two results. Ask of each whether it has a derivative.",
        },
    )
    return "PyTorch refuses `out=` where it would otherwise have recorded a backward step."


@lesson.repair(
    "out-inference",
    "Predictions into a table",
    hints=[
        "Will a gradient ever have to pass through `table`?",
        "No, so `out=` can stay. But the model's forward pass must not be recorded either.",
        "Put the whole loop inside `with torch.no_grad():`.",
    ],
)
def inference(answer: Any) -> str:
    for sizes, classes in (((4, 4, 3), 2), ((1, 5), 3)):
        model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, classes))
        model[0].bias.requires_grad_(False)
        inputs, table = torch.randn(sum(sizes), 3), torch.zeros(sum(sizes), classes)
        wanted, before = model(inputs).sigmoid(), expect.snapshot({"model": model})
        switches = [p.requires_grad for p in model.parameters()]
        recorded: list[bool] = []
        model[2].register_forward_hook(lambda _, __, y, seen=recorded: seen.append(y.requires_grad))
        with _no_refusal("The model's output has a graph, because its weights need gradients."):
            answer(model, list(inputs.split(sizes)), table)
        if not table.any():
            raise Miss("the table is not filled", "The caller reads the very tensor that it gave.")
        expect.close(table, wanted, "the table", "Row i is the sigmoid of the model's output i.")
        expect.unchanged({"model": model}, before)
        if any(recorded):
            raise Miss(
                "the forward pass is still recorded",
                "The table is right, but the model built a graph and saved its activations. "
                "`detach()` and `.data` only drop a graph afterwards.",
            )
        if switches != [p.requires_grad for p in model.parameters()]:
            raise Miss(
                "`requires_grad` was changed",
                "Each parameter must keep its setting, or the next epoch trains other weights.",
            )
        if not model.training:
            raise Miss("the model is left in eval mode", "The next epoch needs it as it was.")
    return "Nothing is recorded, so `out=` has no graph to cut."


@lesson.repair(
    "out-training",
    "Attention weights",
    hints=[
        "Does the loss depend smoothly on what is written into `scratch`?",
        "It does, so both operations must be recorded, in tensors that are new at each step.",
        "Drop both `out=` arguments, give the results a name of their own, and ignore `scratch`.",
    ],
)
def training(answer: Any) -> str:
    def reference(queries: Tensor, keys: Tensor) -> Tensor:
        return (torch.einsum("qd,kd->qk", queries, keys) * keys.shape[1] ** -0.5).softmax(dim=1)

    for rows, columns, width in ((4, 6, 3), (5, 2, 7)):
        scratch = torch.zeros(rows, columns)

        def step(queries: Tensor, keys: Tensor, scratch: Tensor = scratch) -> Any:
            with _no_refusal("The gradient has to pass through this result, so `out=` must go."):
                return answer(queries, keys, scratch)

        queries, keys = _leaf(rows, width), _leaf(columns, width)
        expect.behaves_like(step, reference, queries=queries, keys=keys)
        queries, keys = _leaf(rows, width), _leaf(columns, width)
        with expect.naming(
            expect.FREED,
            "`scratch` keeps the last step's graph",
            "The first step works. But a recorded write gave the caller's buffer a history, and "
            "the second step's backward follows it into a freed graph. `retain_graph=True` would "
            "only keep every step's graph for ever.",
        ):
            step(queries, keys).sum().backward()
        expect.behaves_like(step, reference, queries=-queries.detach(), keys=_leaf(columns, width))
    return "Both operations are recorded, in a history that begins anew at each step."


@lesson.repair(
    "out-nearest",
    "The nearest code",
    hints=[
        "`out=` is used twice. Ask each time whether a gradient must pass through the result.",
        "The distances only lead to an index. The rows that it picks are what must learn.",
        "Compute the distances under `no_grad`. After that block, return `codebook[index]`.",
    ],
)
def nearest(answer: Any) -> str:
    def reference(points: Tensor, codebook: Tensor) -> Tensor:
        return codebook[(points[:, None] - codebook).norm(dim=2).argmin(dim=1)]

    def attached(points: Tensor, codebook: Tensor) -> Tensor:
        with _no_refusal("Either this result needs no graph, or it cannot use `out=`."):
            result = expect.tensor(answer(points, codebook))
        _require_a_graph(result, "Only the search may be detached. Index the attached `codebook`.")
        return result

    for count, codes, width in ((12, 5, 3), (7, 9, 2)):
        points, codebook = _leaf(count, width), _leaf(codes, width)
        expect.behaves_like(attached, reference, points=points, codebook=codebook)
        _require_an_unrecorded_search(answer, points, codebook)
    return "The search needs no graph, and the indexing sends each chosen row its gradient."


@lesson.predict(
    "out-gradients",
    "Follow the gradient",
    hints=[
        "First work out each index, mask and rounded value. From then on, they are constants.",
        "A gradient goes back to the place in `x` that the value came from, once for each use.",
        "The last two are products of `x` and a constant, so the gradient is that constant.",
    ],
)
def gradients(answer: Any) -> str:
    x = torch.tensor([3.0, 1.0, 2.0], requires_grad=True)
    rows = {
        "x[x.argmin()] * 5": (x[x.argmin()] * 5, "The index is a constant. What does it pick?"),
        "x[[2, 2, 0]]": (x[[2, 2, 0]], "Count how often each element appears in the sum."),
        "x.sort().values[:2].square()": (
            x.sort().values[:2].square(),
            "`sort` puts the smallest first, and backward returns each gradient to its old place.",
        ),
        "x * (x > 1.5)": (x * (x > 1.5), "The mask has no graph, but the other factor has."),
        "x * x.round()": (x * x.round(), "Use the product rule. What is the slope of `round`?"),
    }
    expect.predictions(
        answer,
        {key: torch.autograd.grad(y.sum(), x)[0] for key, (y, _) in rows.items()},
        {key: reason for key, (_, reason) in rows.items()},
    )
    return "No gradient passes through a choice, and all of it goes to what was chosen."


@lesson.repair(
    "out-soft",
    "A keypoint from a heatmap",
    hints=[
        "`positions` holds a candidate for each pixel. `argmax` picks one, and has no graph.",
        "Give each pixel a weight. The weights of one map must sum to 1.",
        "Flatten each map, divide by the temperature, take the softmax, and use `@ positions`.",
    ],
)
def soft(answer: Any) -> str:
    def mean_position(weights: Tensor) -> Tensor:
        shares = weights.sum(dim=2), weights.sum(dim=1)
        return torch.stack([(s * torch.arange(s.shape[1])).sum(dim=1) for s in shares], dim=1)

    def reference(heatmaps: Tensor, temperature: float) -> Tensor:
        return mean_position((heatmaps / temperature).flatten(1).softmax(dim=1).view_as(heatmaps))

    for shape, temperature in (((3, 4, 6), 0.5), ((1, 5, 3), 2.0)):
        heatmaps = _leaf(*shape)
        result = expect.tensor(answer(heatmaps.clone(), temperature), shape=(shape[0], 2))
        mistakes = {
            1e-6: ("the choice is still hard", "A peak's own position has no slope to follow."),
            1.0: ("the temperature is not used", "Divide the scores by it, before the softmax."),
            1 / temperature: ("the scores are multiplied by the temperature", "Divide by it."),
        }
        for other, (headline, why) in mistakes.items():
            if expect.agree(result, reference(heatmaps, other)):
                numbers = expect.difference(result, reference(heatmaps, temperature))
                raise Miss(headline, f"{numbers}\n{why}")
        for dim, part in enumerate(("pixel, across the maps", "column", "row")):
            if expect.agree(result, mean_position((heatmaps / temperature).softmax(dim))):
                raise Miss(
                    "the weights of a map do not sum to one",
                    f"Your softmax is over each {part}. Take it over all the pixels of one map.",
                )
        expect.behaves_like(answer, reference, heatmaps=heatmaps, temperature=temperature)
    if not answer(torch.randn(2, 3, 3) + 5, 0.01).isfinite().all():
        raise Miss(
            "a low temperature overflows",
            "At a temperature of 0.01 the result is not finite. `exp` of a large score is "
            "infinite; `softmax` avoids that by subtracting the largest score first.",
        )
    return "Every pixel has a share in the position, so every score gets a gradient."


class _KernelCalls(TorchFunctionMode):
    """Notes whether `torch.hypot` was given a buffer."""

    seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen |= func is torch.hypot and (kwargs or {}).get("out") is not None
        return func(*args, **(kwargs or {}))


def _apply_of(answer: Any) -> Any:
    if not (isinstance(answer, type) and issubclass(answer, torch.autograd.Function)):
        raise Miss(
            "the answer is no `torch.autograd.Function`",
            "Keep the starter's class, and pass the class itself. The check calls its `apply`.",
        )
    return answer.apply


def _backward_matches(apply: Any, reference: Any, why: str, **arguments: Tensor) -> None:
    """First after `sum()`, which tells a wrong formula from a forgotten chain rule."""
    for plain in (True, False):
        mine, theirs = copy.deepcopy(arguments), copy.deepcopy(arguments)
        wanted, result = reference(*theirs.values()), apply(*mine.values())
        expect.unchanged(mine, expect.snapshot(theirs))
        expect.close(result, wanted, "the result")
        if result.dtype != wanted.dtype:
            raise Miss(
                "the result has the wrong dtype",
                f"The inputs are {wanted.dtype} and your buffer is {result.dtype}. `gradcheck` "
                "needs all the digits of float64.",
            )
        weights = torch.ones_like(wanted) if plain else torch.randn_like(wanted)
        wanted.backward(weights)
        with expect.naming(
            "incorrect number of gradients",
            "`backward` returns too few or too many gradients",
            "It returns one for each argument of `forward`, or `None` for one that has none.",
        ):
            result.backward(weights)
        chain_rule = "It is right after `sum()`, so `backward` misuses the gradient that it gets."
        expect.same_gradients(mine, theirs, why if plain else chain_rule)


@lesson.build(
    "out-function",
    "A function around a kernel",
    hints=[
        "Follow `Exp` above. With two inputs, `backward` returns two gradients, in their order.",
        "The derivative of z with respect to x is x / z. Save what the two formulas need.",
        "Fill `z = torch.empty_like(x)`, save `x, y, z`, and return `grad_z * x / z` and its twin.",
    ],
)
def function(answer: Any) -> str:
    apply = _apply_of(answer)
    why = "`backward` returns the derivatives of z for `x` and for `y`, each times `grad_z`."
    for shape, dtype in (((5,), torch.float32), ((2, 3), torch.float64)):
        x, y = _leaf(*shape, dtype=dtype), _leaf(*shape, dtype=dtype)
        _backward_matches(apply, torch.hypot, why, x=x, y=y)
    _backward_matches(apply, torch.hypot, why, x=x.detach(), y=y)
    with _KernelCalls() as kernel:
        first = apply(x, y)
    if not kernel.seen:
        raise Miss("the kernel is not used", "`forward` must call `torch.hypot(x, y, out=...)`.")

    wanted = torch.hypot(x, y)
    (slope,) = torch.autograd.grad(wanted.sum(), x)
    apply(2 * x, y + 1)
    why = "Each call needs a buffer of its own, and its own saved tensors."
    if not expect.agree(first, wanted):
        raise Miss("a second call overwrites the first result", why)
    with expect.sound_graph(why):
        expect.close(
            torch.autograd.grad(first.sum(), x)[0], slope, "the first call's gradient", why
        )

    inputs = x.clone(), y.clone()
    result = apply(*inputs)
    for each in inputs:
        each.add_(1)
    if _silently_wrong(result, (x, y), torch.autograd.grad(torch.hypot(x, y).sum(), (x, y))):
        raise Miss(
            "an overwritten input goes unnoticed",
            "The inputs were changed after forward. Backward raised nothing, and gave a wrong "
            "gradient. Only what goes through `ctx.save_for_backward` has its version checked.",
        )
    with expect.naming("Jacobian mismatch", "`gradcheck` fails", "The formula is not exact."):
        torch.autograd.gradcheck(apply, (x, y))
    return "The kernel runs unrecorded, and your `backward` stands in for it in the graph."


def _silently_wrong(result: Tensor, leaves: tuple[Tensor, ...], wanted: tuple[Tensor, ...]) -> bool:
    try:
        return not all(map(expect.agree, torch.autograd.grad(result.sum(), leaves), wanted))
    except RuntimeError as error:
        if expect.OVERWRITTEN not in str(error):
            raise
        return False


@lesson.repair(
    "out-backward",
    "A backward that passed its test",
    hints=[
        "What can a vector of row numbers have, that `[2, 0]` has not?",
        "A row that is taken twice needs the sum of two gradients. Assignment keeps only one.",
        "`grad_table.index_add_(0, rows, grad_taken)` adds once for each entry of `rows`.",
    ],
)
def backward(answer: Any) -> str:
    apply = _apply_of(answer)
    for count, width in ((5, 3), (8, 2)):
        distinct = torch.randperm(count)[:3]
        for rows, why in (
            (distinct, "Each row's gradient goes back to the row of `table` that it came from."),
            (
                distinct[[0, 1, 0, 2, 0, 1]],
                "Some rows are taken more than once, and need the sum of their gradients. Through "
                "an index, both `=` and `+=` keep just one of them.",
            ),
        ):
            table = _leaf(count, width, dtype=torch.float64)
            _backward_matches(apply, lambda table, rows: table[rows], why, table=table, rows=rows)
    return "Gradients add up over each use of a row. `gradcheck` tests only the input it gets."


@lesson.repair(
    "out-router",
    "Undo a false fix",
    hints=[
        "Follow the path from the router to the result. Where is it cut?",
        "`max` has two results. `choice` can have no gradient, but `confidence` needs one.",
        "Use `confidence, choice = chances.max(dim=1)`, with no `detach()` and no `out=`.",
    ],
)
def router(answer: Any) -> str:
    def reference(router: nn.Module, experts: nn.ModuleList, x: Tensor) -> Tensor:
        chances = router(x).softmax(dim=1)
        picks = enumerate(chances.argmax(dim=1).tolist())
        return torch.stack([chances[row, pick] * experts[pick](x[row]) for row, pick in picks])

    for rows, count in ((9, 3), (6, 4)):
        gate, x = nn.Linear(5, count), _leaf(rows, 5)
        experts = nn.ModuleList(nn.Linear(5, 2) for _ in range(count))
        with _no_refusal("That is the error which `detach()` was hiding."):
            result = expect.tensor(answer(gate, experts, x.clone()), shape=(rows, 2))
        blend = (gate(x).softmax(1)[..., None] * torch.stack([e(x) for e in experts], 1)).sum(1)
        if expect.agree(result, blend):
            raise Miss(
                "every expert has a share in each row",
                "A soft selection trains the router, but is another model. Keep the hard choice.",
            )
        expect.behaves_like(answer, reference, router=gate, experts=experts, x=x)
    return "The choice stays hard, and the router learns through the confidence that it chose."


def _survivors(boxes: Tensor, scores: Tensor, threshold: float) -> list[int]:
    def overlap(a: Tensor, b: Tensor) -> Tensor:
        shared = (a[2:].minimum(b[2:]) - a[:2].maximum(b[:2])).clamp(min=0).prod()
        return shared / ((a[2:] - a[:2]).prod() + (b[2:] - b[:2]).prod() - shared)

    keep: list[int] = []
    for index in scores.argsort(descending=True).tolist():
        if all(overlap(boxes[index], boxes[other]) <= threshold for other in keep):
            keep.append(index)
    return keep


@lesson.repair(
    "out-case",
    "Suppression in training",
    hints=[
        "Which lines only work out `keep`, and which one produces what the loss will see?",
        "The search can run unrecorded, `out=` and all. The last indexing cannot.",
        "Put everything but the `return` line inside `with torch.no_grad():`.",
    ],
)
def case(answer: Any) -> str:
    for count, threshold in ((14, 0.25), (9, 0.5), (1, 0.3), (0, 0.3)):
        corners = 2.5 * torch.rand(count, 2)
        boxes = torch.cat([corners, corners + 2 + torch.rand(count, 2)], dim=1).requires_grad_()
        mine = {"boxes": boxes, "scores": torch.rand(count, requires_grad=True)}
        theirs = copy.deepcopy(mine)
        keep = _survivors(boxes.detach(), mine["scores"], threshold)
        no_boxes = expect.naming(
            "",
            "an image with no boxes raises an error",
            "Then nothing is kept. An empty list can be an index, but a tensor made from one "
            "holds floats, and an empty list cannot be stacked.",
        )
        refusal = _no_refusal("This call belongs to the search, which needs no graph.")
        with refusal if count else no_boxes:
            returned = answer(*mine.values(), threshold)
        results = expect.several(returned, 2)
        expect.unchanged(mine, expect.snapshot(theirs))
        losses = []
        for name, result in zip(mine, results, strict=True):
            wanted, why = theirs[name][keep], f"Keep the same {len(keep)} of {count}, best first."
            if expect.tensor(result).shape[:1] != wanted.shape[:1]:
                raise Miss("other boxes are kept", f"Got the shape {list(result.shape)}. {why}")
            expect.close(result, wanted, f"the tensor of kept {name}", why)
            if count:
                _require_a_graph(result, f"Index the attached `{name}`, with the recording on.")
                weights = torch.randn_like(wanted)
                wanted.backward(weights)
                losses.append((result * weights).sum())
        with expect.sound_graph():
            torch.autograd.backward(losses)
        expect.same_gradients(mine, theirs, "Each kept row gets its gradient, and the rest zeros.")
        _require_an_unrecorded_search(answer, *mine.values(), threshold)
    return "The search records nothing, so `out=` is free to stay. What it chose is still attached."
