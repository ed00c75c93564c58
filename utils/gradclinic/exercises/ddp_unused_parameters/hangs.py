"""Ranks that do not make the same all-reduces."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gradclinic.checking import Miss, expect
from gradclinic.exercises.ddp_unused_parameters.averaging import lesson
from gradclinic.exercises.ddp_unused_parameters.training import (
    BYPASSED,
    CLASSES,
    EACH_STEP,
    Batch,
    SegNet,
    criterion,
    differing,
    in_step,
    learnt,
    on_ranks,
    sgd,
    shards,
    train_alone,
)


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
