"""Checks and hints for lesson 04."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradclinic.checking import Lesson, Miss, expect
from gradclinic.exercises.dataparallel import probes
from gradclinic.parallel.virtual import simulated_gpus

lesson = Lesson("04_dataparallel", "DataParallel: one batch, several GPUs")

MACHINES = ((2, 8), (3, 7), (4, 2), (1, 3))
"""GPUs and rows: equal chunks, uneven chunks, idle GPUs, and no gather at all."""


class _Means(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.mean().unsqueeze(0)


@lesson.predict(
    "dp-chunks",
    "Who gets which rows",
    hints=[
        "Work out the size of a full chunk first.",
        "Divide the rows by the GPUs and round up. Deal chunks of that size until no row is left.",
        "A GPU that gets no row runs no replica. And dimension 0 is cut, whatever it stands for.",
    ],
)
def chunks(answer: Any) -> str:
    def sizes(shape: tuple[int, ...], gpus: int) -> list[int]:
        with simulated_gpus(gpus):
            return [len(chunk) for chunk in nn.parallel.scatter(torch.ones(shape), range(gpus))]

    questions = {
        "10 rows, 4 GPUs": ((10,), 4, "The chunks are not balanced: only the last is short."),
        "9 rows, 4 GPUs": ((9,), 4, "Round the size up. A GPU with no row is not listed."),
        "2 rows, 3 GPUs": ((2,), 3, "List only the replicas that run. None gets an empty chunk."),
        "shape [2, 8, 16], 2 GPUs": ((2, 8, 16), 2, "The scatter cannot know where the batch is."),
    }
    expect.predictions(
        answer,
        {key: sizes(shape, gpus) for key, (shape, gpus, _) in questions.items()},
        {key: reason for key, (_, _, reason) in questions.items()},
    )
    return "Chunks can be uneven, GPUs can be idle, and dimension 0 is cut whatever it means."


@lesson.build(
    "dp-by-hand",
    "Scatter and gather by hand",
    hints=[
        "You need three tensor operations: one that splits, one that moves, and one that joins.",
        "Move each chunk to its replica's GPU. Move each output back before you join them.",
        "Zip the replicas with `x.chunk(len(devices))` and `devices`; finish with `torch.cat`.",
    ],
)
def by_hand(answer: Any) -> str:
    apart = "Each chunk must go to its replica's GPU, and each output must return to be joined."
    for devices, rows in (([0, 1], 6), ([2, 0, 1], 7), ([1, 3, 0, 2], 2)):
        theirs: dict[str, Any] = {
            "module": nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2)),
            "x": torch.randn(rows, 3, requires_grad=True),
        }
        with probes.machine(4, {"same device": ("tensors from two devices meet", apart)}):
            mine = probes.on_gpu(theirs, devices[0])
            calls = probes.watch(mine["module"][0])
            result = expect.tensor(answer(*mine.values(), list(devices)), shape=(rows, 2))
            if probes.node_names(result) & {"ScatterBackward", "GatherBackward"}:
                raise Miss(
                    "PyTorch's own scatter or gather does the work",
                    "That is right in real code. Here, build both from tensor operations.",
                )
            probes.require_shared(calls, rows, devices)
            if result.get_device() != devices[0]:
                where = f"With devices={devices} it belongs on cuda:{devices[0]}"
                raise Miss("the result is on the wrong device", f"{where}, not {result.device}.")
            wanted = theirs["module"](theirs["x"])
            expect.close(result, wanted, "the result", "Keep the rows in their order.")
            why = "Each copy must be recorded. `deepcopy` and `detach()` make tensors that are not."
            probes.same_backward(result, wanted, mine, theirs, why)
    return "Splitting, moving and joining are all recorded, so the backward pass comes for free."


@lesson.predict(
    "dp-row-weights",
    "What a row weighs",
    hints=[
        "First work out the chunks, and so how many replicas run.",
        "A row is averaged twice: within its chunk, and then, by `mean()`, over the replicas.",
        "With `mean()` the weight is 1 / (rows in its chunk * replicas). `sum()` drops a factor.",
    ],
)
def row_weights(answer: Any) -> str:
    def weight(rows: int, gpus: int, combine: Callable[[Tensor], Tensor], row: int) -> float:
        with simulated_gpus(gpus):
            errors = torch.ones(rows, device="cuda", requires_grad=True)
            (slope,) = torch.autograd.grad(combine(nn.DataParallel(_Means())(errors)), errors)
            return slope[row].item()

    truth = {
        "5 rows, 2 GPUs, losses.mean(): first row": weight(5, 2, torch.mean, 0),
        "5 rows, 2 GPUs, losses.mean(): last row": weight(5, 2, torch.mean, -1),
        "6 rows, 4 GPUs, losses.mean(): any row": weight(6, 4, torch.mean, 0),
        "8 rows, 4 GPUs, losses.sum(): any row": weight(8, 4, torch.sum, 0),
    }
    reasons = (
        "The row shares its replica's weight with the other rows of its chunk.",
        "The last chunk is shorter, and its replica weighs as much as the first.",
        "How many replicas run? The mean is over those, not over the GPUs.",
        "Each replica has averaged its own chunk, and nothing divides by the replicas.",
    )
    expect.predictions(answer, truth, dict(zip(truth, reasons, strict=True)))
    return "A mean of means is exact on equal chunks only, and a sum of means grows with the GPUs."


@lesson.repair(
    "dp-devices",
    "A module that runs anywhere",
    hints=[
        "There are two faults: where `steps` gets its device, and how `frequencies` is kept.",
        "A replica has no parameters to ask, and gets no copy of a plain attribute.",
        "Use `device=x.device`, and `self.register_buffer(...)` with no `.cuda()`.",
    ],
)
def devices(answer: Any) -> str:
    tied = (
        "it does not run on the CPU",
        "The module and its input were left on the CPU, and a tensor of yours went to a GPU. Name "
        "no device in the module, not even with `.cuda()`: the caller moves it.",
    )
    for gpus, shape in ((2, (4, 5, 3)), (3, (5, 2, 6)), (0, (2, 3, 4))):
        width = shape[-1]
        x, gain = torch.randn(shape, requires_grad=True), torch.ones(width, requires_grad=True)
        wave = torch.outer(torch.arange(shape[1]), torch.linspace(0.1, 1.0, width)).sin()
        with probes.machine(gpus or 1, None if gpus else {"same device": tied}):
            module = answer(width)
            if not isinstance(module, nn.Module):
                raise Miss("the answer is not a module", "Keep `Positions` an `nn.Module`.")
            mine = {"x": x.detach().to("cuda" if gpus else "cpu").requires_grad_()}
            model = nn.DataParallel(module.cuda()) if gpus else module
            result = expect.tensor(model(mine["x"]))
            trained = [p for p in module.parameters() if p.requires_grad]
            if len(trained) > 1:
                raise Miss(
                    "`frequencies` is trained",
                    "A parameter does reach every replica, but the optimiser would change it too.",
                )
            if not trained:
                raise Miss("`gain` is not trained", "It has to stay a parameter.")
            if result.device != mine["x"].device:
                raise Miss(*tied)
            wanted = x + gain * wave
            expect.close(result, wanted, "the result", "Keep the starter's formula.")
            theirs = {"x": x, "gain": gain}
            probes.same_backward(result, wanted, mine | {"gain": trained[0]}, theirs, "")
    return "Every tensor now follows either the module or its input, so no device is named."


class _Calibrated(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.layer = nn.Linear(3, classes)

    def forward(self, x: Tensor, temperatures: Any, offsets: Tensor) -> Tensor:
        temperatures = torch.as_tensor(temperatures, device=x.device)
        return self.layer(x) / temperatures[:, None] + offsets


@lesson.repair(
    "dp-inputs",
    "One for each row, one for each class",
    hints=[
        "Ask of each argument: will it be split, and should it be?",
        "Whatever is a tensor is split by rows. So give both arguments one entry for each row.",
        "`torch.tensor(temperatures)`, and `offsets.expand(len(x), -1)`.",
    ],
)
def inputs(answer: Any) -> str:
    known = {
        r"must match.* dimension 0": (
            "an argument's rows do not match the chunk's",
            "A Python list reaches every replica whole. Only a tensor is split with `x`.",
        ),
        r"must match.* dimension 1": (
            "the offsets are split between the replicas",
            "A tensor is cut along dimension 0, and each replica needs the offsets of all classes.",
        ),
        r"unsupported operand|can only concatenate": (
            "the offsets are no longer a tensor",
            "A list would reach every replica whole, but it has no graph, and cannot be added.",
        ),
    }
    for gpus, rows in MACHINES:
        temperatures = torch.empty(rows).uniform_(0.5, 2.0).tolist()
        theirs: dict[str, Any] = {
            "module": _Calibrated(12),
            "x": torch.randn(rows, 3, requires_grad=True),
            "offsets": torch.randn(12, requires_grad=True),
        }
        with probes.machine(gpus, known):
            mine = probes.on_gpu(theirs)
            calls, model = probes.watch(mine["module"].layer), nn.DataParallel(mine["module"])
            result = expect.tensor(answer(model, mine["x"], list(temperatures), mine["offsets"]))
            if len(result) < rows:
                raise Miss(
                    "rows are lost",
                    f"{rows} rows went in, and {len(result)} came out. Only as many replicas run "
                    "as the shortest tensor has chunks, and the other rows are silently dropped.",
                )
            probes.require_shared(calls, rows, range(gpus))
            wanted = theirs["module"](theirs["x"], temperatures, theirs["offsets"])
            expect.close(result, wanted, "the result", "Each row needs its own temperature.")
            why = "What you pass in must stay connected to the tensor that you were given."
            probes.same_backward(result, wanted, mine, theirs, why)
    return "Both arguments now have one entry for each row, so the scatter splits them with `x`."


@lesson.repair(
    "dp-outputs",
    "A report from each replica",
    hints=[
        "Two of the three values cannot be gathered.",
        "Every value has to be a tensor that is still on the replica's GPU.",
        "Remove `.cpu()` and `.item()`. The caller can convert after the gather.",
    ],
)
def outputs(answer: Any) -> str:
    for gpus, rows in MACHINES:
        theirs: dict[str, Any] = {"layer": nn.Linear(3, 4), "x": 3 * torch.randn(rows, 3)}
        logits = theirs["layer"](theirs["x"])
        guesses, missed = logits.argmax(dim=1), torch.arange(rows) % 3 == 1
        with probes.machine(gpus):
            mine = probes.on_gpu(theirs)
            model = nn.DataParallel(answer(mine["layer"]))
            report = model(mine["x"], ((guesses + missed) % 4).cuda())
            if not isinstance(report, dict) or {"logits", "guesses", "correct"} - set(report):
                raise Miss("the report lacks a key", "Return a dict with the starter's three keys.")
            expect.close(report["guesses"], guesses, '`report["guesses"]`')
            count = expect.tensor(report["correct"], '`report["correct"]`').sum()
            why = "It must be a count. Counts add up over the replicas, and shares do not."
            expect.close(count, (~missed).sum(), "the number of right guesses", why)
            expect.close(report["logits"], logits, '`report["logits"]`')
            probes.same_backward(
                report["logits"], logits, mine, theirs, "The logits need their graph."
            )
    return "Every value stays a GPU tensor until the gather has joined it."


class _Counter(nn.Module):
    rows: Tensor
    total: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.calls = 0
        self.log: list[str] = []
        self.register_buffer("rows", torch.tensor(0))
        self.register_buffer("total", torch.tensor(0))

    def forward(self, x: Tensor) -> None:
        self.calls += 1
        self.log.append("called")
        self.rows.add_(len(x))
        self.total = self.total + len(x)


@lesson.predict(
    "dp-state",
    "What is left after the call",
    hints=[
        "For each line, ask: does it assign to the replica, or write into an existing object?",
        "An assignment is lost. A write lasts if the original module holds that very object.",
        "A shallow copy shares the list. Only the first replica shares the buffers.",
    ],
)
def state(answer: Any) -> str:
    with simulated_gpus(2):
        counter = _Counter().cuda()
        nn.DataParallel(counter)(torch.ones(5).cuda())
        rows, total = int(counter.rows), int(counter.total)
    expect.predictions(
        answer,
        {"calls": counter.calls, "len(log)": len(counter.log), "rows": rows, "total": total},
        {
            "calls": "An int cannot change in place, so `+=` assigns a new one. To which module?",
            "len(log)": "A shallow copy does not copy the list. How many replicas append to it?",
            "rows": "Which replica's buffer has the original's memory, and how long is its chunk?",
            "total": "This makes a new tensor, and assigns it. Does any memory get written to?",
        },
    )
    return "Assignments are lost with the replica. Only writes into shared objects last."


@lesson.repair(
    "dp-penalty",
    "The penalty that vanished",
    hints=[
        "Which module is `self` while `forward` runs, and which is `model.module`?",
        "Only what `forward` returns leaves a replica. Mind the uneven chunks.",
        "Return `hidden` beside the prediction, and compute the penalty after the gather.",
    ],
)
def penalty(answer: Any) -> str:
    for gpus, rows in MACHINES:
        encoder, head = nn.Linear(3, 5), nn.Linear(5, 2)
        # The last row is unlike the others, so that a wrong weight always shows.
        x, y = torch.randn(rows, 3) / 4, torch.randn(rows, 2) / 4
        x[-1] += 5
        theirs = {"encoder": encoder, "head": head, "x": x, "y": y}
        hidden = encoder(x).tanh()
        error, cost = (head(hidden) - y).square().mean(), 0.5 * hidden.square()
        with probes.machine(gpus):
            mine = probes.on_gpu(theirs)
            calls = probes.watch(mine["encoder"])
            loss = probes.one_loss(answer(*mine.values()), gpus)
            probes.require_shared(calls, rows, range(gpus))
            wanted, means = error + cost.mean(), probes.mean_of_means(cost, gpus)
            suspects = {
                probes.LOST: error,
                probes.UNEVEN: error + means,
                probes.SUMMED: error + gpus * means,
            }
            probes.require_loss(loss, wanted, suspects, f"{rows} rows on {gpus} GPU(s)")
            why = "The value is right, so a part of the loss has lost its graph."
            probes.same_backward(loss, wanted, mine, theirs, why)
    return "The penalty leaves the replicas as an output, so it is gathered, graph and all."


def _network(*names: str) -> nn.Module:
    return nn.ModuleDict(
        {name: nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)) for name in names}
    )


@lesson.repair(
    "dp-checkpoint",
    "A checkpoint from anywhere",
    hints=[
        "`strict=False` only hides the mismatch. Make the names match, and load strictly.",
        'The wrapper adds "module." once, at the front. A layer\'s own name may contain it too.',
        'Build a new dict, with the keys `name.removeprefix("module.")`.',
    ],
)
def checkpoint(answer: Any) -> str:
    def saved(names: Sequence[str], prefix: str) -> dict[str, Tensor]:
        state = _network(*names).state_dict(prefix=prefix)
        for value in state.values():
            value += torch.randint(1, 9, value.shape)
        return state

    plain, tricky = ("body", "head"), ("encoder", "gate_module")
    for names, prefix, headline in (
        (plain, "module.", "a wrapper's checkpoint does not load"),
        (plain, "", "a bare model's checkpoint does not load"),
        (tricky, "module.", "a layer's own name is damaged"),
        (tricky, "", "a layer's own name is damaged"),
    ):
        model, state = _network(*names), saved(names, prefix)
        before = copy.deepcopy(state)
        why = f"The model's layers are {list(names)}, and the checkpoint's names are like "
        why += f"{prefix + names[0] + '.0.weight'!r} and {prefix + names[1] + '.0.weight'!r}."
        with expect.naming(r"(Missing|Unexpected) key", headline, why):
            answer(model, state)
        if state.keys() != before.keys():
            raise Miss("`state` was changed", "The caller may still need it. Build a new dict.")
        expect.unchanged(state, before)
        for name, value in model.state_dict().items():
            if not torch.equal(value, before[prefix + name]):
                skipped = f"Nothing raised, but `{name}` does not have its saved value."
                raise Miss("weights are silently skipped", f"{skipped} {why}")
    for prefix in ("module.", ""):
        for layers, fault in (
            (plain[:1], "lacks a layer"),
            ((*plain, "extra"), "has a spare layer"),
        ):
            try:
                answer(_network(*plain), saved(layers, prefix))
            except Exception:
                continue
            raise Miss(
                "a checkpoint that does not fit is accepted",
                f"This one {fault}, and nothing raised. Load strictly, and let the error through.",
            )
    return "Only the wrapper's prefix is removed, and a strict load still guards the rest."


@lesson.repair(
    "dp-case",
    "The same gradient on any machine",
    hints=[
        "The gather returns one loss for each replica, and the chunks may differ in size.",
        "Average once, after the gather, over something that does not depend on the split.",
        "Return a loss for each row, with `.mean(dim=1)`, and take the mean of those outside.",
    ],
)
def case(answer: Any) -> str:
    for (gpus, rows), width in zip(MACHINES, (1, 3, 2, 2), strict=True):
        layer, x, y = nn.Linear(4, width), torch.randn(rows, 4), torch.randn(rows, width)
        y[-1] += 8  # unlike the other rows, so that a wrong weight always shows
        theirs = {"layer": layer, "x": x, "y": y}
        errors = (layer(x) - y).square()
        with probes.machine(gpus):
            mine = probes.on_gpu(theirs)
            calls = probes.watch(mine["layer"])
            prediction, loss = expect.several(answer(*mine.values()), 2)
            probes.require_shared(calls, rows, range(gpus))
            expect.close(prediction, layer(x), "the prediction")
            means, at = probes.mean_of_means(errors, gpus), f"{rows} rows on {gpus} GPU(s)"
            suspects = {
                probes.UNEVEN: means,
                probes.SUMMED: gpus * means,
                probes.FIRST: errors.chunk(gpus)[0].mean(),
                probes.BY_ROWS: errors.sum() / rows,
            }
            probes.require_loss(probes.one_loss(loss, gpus), errors.mean(), suspects, at)
            errors.mean().backward()
            why = f"With {at}, the loss is right. Run backward once, on that loss, with its graph."
            expect.same_gradients(mine, theirs, why)
    return "The loss is averaged once, over the whole batch, so the split no longer matters."
