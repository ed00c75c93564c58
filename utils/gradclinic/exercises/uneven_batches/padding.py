"""Batches of sequences: what their padding costs, and how they cross several GPUs."""

import operator
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from gradclinic.checking import Lesson, Miss, expect
from gradclinic.exercises.dataparallel import probes
from gradclinic.parallel.virtual import simulated_gpus

lesson = Lesson("08_uneven_batches", "Uneven batches, and the workers that load them")

RAGGED: probes.Known = {
    "has invalid shape": (
        "the replicas' outputs differ in width",
        "The gather joins along dimension 0, and needs every other dimension to agree.",
    ),
}


def rectangle(lengths: list[int]) -> Tensor:
    return pad_sequence([torch.ones(length) for length in lengths], batch_first=True)


@lesson.predict(
    "batch-slots",
    "Count the slots",
    hints=[
        "Write out the batches first. Then find the longest sentence of each.",
        "A batch has its number of rows, times its longest sentence. Add up the batches.",
        "The first pair, [2, 3], has 2 × 3 slots. `DataParallel` gets a batch that is already "
        "padded, and cuts only its rows.",
    ],
)
def slots(answer: Any) -> str:
    def in_pairs(lengths: list[int]) -> int:
        return sum(rectangle(lengths[at : at + 2]).numel() for at in range(0, len(lengths), 2))

    lengths = [2, 3, 20, 4, 5, 2, 10, 3]
    with simulated_gpus(2):
        chunk = nn.parallel.scatter(rectangle(lengths), [0, 1])[1]
    questions = {
        "one batch of 8": (rectangle(lengths).numel(), "Every row is as wide as the longest."),
        "batches of 2, in all": (in_pairs(lengths), "Each pair is as wide as its own longer one."),
        "batches of 2, sorted by length, in all": (
            in_pairs(sorted(lengths)),
            "Sort first, then pair the neighbours. A pair of unequal lengths still has padding.",
        ),
        "one batch of 8 on 2 GPUs: the second GPU's chunk": (
            chunk.numel(),
            "The batch is padded before it is scattered, and the scatter trims nothing.",
        ),
    }
    truth = {key: value for key, (value, _) in questions.items()}
    expect.predictions(answer, truth, {key: why for key, (_, why) in questions.items()})
    return "A sentence costs as much as the longest one that it shares a batch with."


def _batches_within(answer: Any, lengths: list[int], budget: int) -> list[list[int]]:
    """The answer's batches, once they hold each index once, and keep to the budget."""
    given = list(lengths)
    result = answer(given, budget)
    if given != lengths:
        raise Miss("`lengths` was changed", "The indices refer to the caller's order. Keep it.")
    try:
        batches = [[operator.index(index) for index in batch] for batch in result]
    except TypeError:
        raise Miss(
            "the result is not a list of lists of indices", f"It is {result!r:.100}."
        ) from None
    at = f"With {lengths if len(lengths) < 10 else 'a corpus'} and a budget of {budget}"
    if not all(batches):
        raise Miss("a batch is empty", f"{at}, one batch has no index. It cannot be padded.")
    found, wanted = Counter(i for batch in batches for i in batch), Counter(range(len(lengths)))
    if found != wanted:
        if found == Counter(lengths):
            raise Miss("the batches hold lengths", "The loader needs indices into `lengths`.")
        if spare := found - wanted:
            raise Miss("an index is repeated or unknown", f"{at}, {min(spare)} is one too many.")
        lost = min(wanted - found)
        raise Miss(
            "a sentence is left out", f"{at}, index {lost} (length {lengths[lost]}) is in no batch."
        )
    for batch in batches:
        rows, longest = len(batch), max(lengths[index] for index in batch)
        if rows > 1 and rows * longest > budget:
            raise Miss(
                "a batch is over the budget",
                f"{at}, one has {rows} rows × {longest} = {rows * longest} slots. "
                "The padding counts too.",
            )
    return batches


@lesson.build(
    "batch-budget",
    "Batches within a budget",
    hints=[
        "Sort the indices, not the lengths: `sorted(range(len(lengths)), key=...)`.",
        "In rising order, the sentence that you add is the longest of its batch so far.",
        "Start a new batch when there is none, or when `(len(batch) + 1) * length > budget`.",
    ],
)
def budgeted(answer: Any) -> str:
    for lengths, budget in (([5, 30, 2, 9, 3, 3, 10], 20), ([12, 15], 10), ([4], 8)):
        _batches_within(answer, lengths, budget)
    for budget in (300, 700):
        lengths = torch.empty(2000).log_normal_(2.4, 0.7).ceil().int().tolist()
        batches = _batches_within(answer, lengths, budget)
        filled = sum(lengths) / (budget * len(batches))
        padding = 1 - sum(lengths) / sum(len(b) * max(lengths[i] for i in b) for b in batches)
        if filled < 0.75:
            numbers = f"Words fill {filled:.0%} of the budget, and should fill 75%."
            if padding > 0.2:
                why = f"{padding:.0%} of the slots are padding. Put like lengths together."
                raise Miss("long and short sentences share batches", f"{numbers} {why}")
            raise Miss("the batches are too small", f"{numbers} Add rows while they fit.")
    return "Like lengths share a batch, and the budget caps the memory of every step."


@lesson.repair(
    "batch-total-length",
    "A recurrent layer on several GPUs",
    hints=[
        "There are two faults: one where the input is packed, and one where it is unpacked.",
        "Packing wants its lengths on the CPU. Unpacking needs a width that all replicas share.",
        "Pack with `lengths.cpu()`, and unpack with `total_length=x.shape[1]`.",
    ],
)
def total_length(answer: Any) -> str:
    known = RAGGED | {
        "1D CPU int64 tensor": (
            "the lengths are on a GPU",
            "The scatter moves every tensor. Only code inside `forward` can bring them back.",
        ),
        "must be sorted in decreasing order": (
            "the rows are taken to be sorted",
            "They come in any order. Keep `enforce_sorted=False`.",
        ),
    }
    cases = ((2, 7, [3, 7, 2, 4]), (3, 9, [2, 4, 6, 1, 3]), (1, 5, [2, 3]))
    for gpus, steps, lengths in cases:
        rnn = nn.GRU(3, 2, batch_first=True, bidirectional=True)
        x = torch.randn(len(lengths), steps, 3, requires_grad=True)
        theirs = {"rnn": rnn, "x": x}
        alone = [rnn(row[:length])[0] for row, length in zip(x, lengths, strict=True)]
        wanted = torch.stack([nn.functional.pad(y, (0, 0, 0, steps - len(y))) for y in alone])
        with probes.machine(gpus, known):
            mine = probes.on_gpu(theirs)
            model = nn.DataParallel(answer(mine["rnn"]))
            result = expect.tensor(model(mine["x"], torch.tensor(lengths)))
            if result.dim() == 3 and result.shape[1] != steps:
                raise Miss(
                    "the output is not as wide as `x`",
                    f"`x` has {steps} steps, and the output {result.shape[1]}.",
                )
            expect.tensor(result, shape=wanted.shape)
            real = rectangle([*lengths, steps])[:-1].bool()
            if not expect.agree(result.cpu()[real], wanted[real]):
                raise Miss(
                    "the real steps have the wrong values",
                    f"{expect.difference(result.cpu()[real], wanted[real])}\nUnless each row is "
                    "packed to its own length, the backward direction reads the padding first.",
                )
            expect.close(result, wanted, "the padding", "It must be zeros.")
            why = "The values are right, but the graph is cut on the way."
            probes.same_backward(result, wanted, mine, theirs, why)
    return "Every replica unpacks to the width of the whole batch, so the gather can join them."


class _Scorer(nn.Module):
    """Gives one number for a batch of any shape, and notes what each replica was handed."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3))
        self.calls: list[tuple[int, list[list[int]], float]] = []

    def forward(self, *batch: Any, scale: float = 1.0) -> Tensor:
        if not batch or not all(isinstance(part, Tensor) for part in batch):
            raise TypeError(f"the module takes tensors, and got {[type(p) for p in batch]}")
        self.calls.append((self.weight.get_device(), [list(part.shape) for part in batch], scale))
        return scale * torch.stack([(part * self.weight).sin().sum() for part in batch]).sum()[None]


@lesson.build(
    "batch-scatter",
    "Override the scatter",
    hints=[
        "`inputs` is a tuple with one element: the list of batches.",
        "Nothing has to be cut. Move each tensor of batch `i` to `device_ids[i]`.",
        "Return two lists: each batch's tuple of moved tensors, and `[kwargs] * len(batches)`.",
    ],
)
def scatter(answer: Any) -> str:
    known = RAGGED | {
        "same device": (
            "a batch is not on its replica's GPU",
            "Replica `i` runs on `device_ids[i]`, and every tensor of its batch must be there.",
        ),
        "the module takes tensors": (
            "a replica does not get its batch's tensors as arguments",
            "Each replica is called as `module(*arguments)`, with the tuple that you give it.",
        ),
        r"AssertionError: *($|.*kwargs)": (
            "the two sequences differ in length",
            "Return one dict for each tuple of arguments, also when some GPUs stay idle.",
        ),
    }
    # The GPUs, the number of batches, the tensors in each, and the options.
    cases: tuple[tuple[list[int], int, int, dict[str, float]], ...] = (
        ([0, 1], 2, 2, {}),
        ([2, 0, 1], 3, 1, {"scale": 3.0}),
        ([0, 1, 2], 2, 3, {"scale": 0.5}),
        ([0], 1, 2, {}),
    )
    for gpus, count, parts, options in cases:
        shapes = [[[2 + n, 5 - n + part, 3] for part in range(parts)] for n in range(count)]
        batches = [tuple(torch.randn(s, requires_grad=True) for s in each) for each in shapes]
        copies = [tuple(t.detach().clone().requires_grad_() for t in each) for each in batches]
        scorer = _Scorer()
        with probes.machine(max(gpus) + 1, known):
            module = probes.on_gpu({"module": scorer}, gpus[0])["module"]
            result = answer(module, device_ids=gpus)(list(copies), **options)
            got = sorted((gpu, seen) for gpu, seen, _ in module.calls)
            if got != (dealt := sorted(zip(gpus, shapes, strict=False))):
                raise Miss(
                    "a replica does not get its own batch, whole",
                    f"As (GPU, shapes), expected {dealt}.\nThe replicas got {got}.",
                )
            if any(scale != options.get("scale", 1.0) for *_, scale in module.calls):
                raise Miss("the options are lost", f"Every replica must get {options}.")
            wanted = torch.cat([scorer(*batch, **options) for batch in batches])
            expect.close(result, wanted, "the result", "Move the tensors, and change no value.")
            mine = {"module": module, "batches[-1][0]": copies[-1][0]}
            theirs = {"module": scorer, "batches[-1][0]": batches[-1][0]}
            why = "`.to()` is recorded in the graph. `detach()` and `.data` cut it."
            probes.same_backward(result, wanted, mine, theirs, why)
    return "Each batch moves whole, and replicate, apply and gather stay as they were."
