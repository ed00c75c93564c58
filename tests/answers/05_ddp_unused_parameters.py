# %% right="ddp-step"
on_rank_1 = {"gradient": (4 + 16) / 2, "weight after the wrap": 2, "weight after the step": 1}

# %% wrong="ddp-step" says="not by averaging"
on_rank_1 = {"weight after the wrap": 5.0, "gradient": 22.0, "weight after the step": 2.8}

# %% wrong="ddp-step" says="think again about 'gradient'"
on_rank_1 = {"weight after the wrap": 2.0, "gradient": 16.0, "weight after the step": 0.4}


# %% right="ddp-average"
def average_gradients(net):
    trainable = [p for p in net.parameters() if p.requires_grad]
    own = [torch.zeros_like(p) if p.grad is None else p.grad for p in trainable]
    flat = torch.cat([each.flatten() for each in own]) / dist.get_world_size()
    dist.all_reduce(flat)
    for p, mean in zip(trainable, flat.split([p.numel() for p in trainable]), strict=True):
        p.grad = mean.view_as(p)


# %% wrong="ddp-average" says="leaves the sum in the tensor that it is given"
def average_gradients(net):
    for p in net.parameters():
        if p.requires_grad:
            p.grad = dist.all_reduce(p.grad) / dist.get_world_size()


# %% wrong="ddp-average" says="the ranks do not make the same all-reduces"
def average_gradients(net):
    for p in net.parameters():
        if p.grad is not None:
            dist.all_reduce(p.grad)
            p.grad /= dist.get_world_size()


# %% wrong="ddp-average" says="the gradients are summed"
def average_gradients(net):
    for p in net.parameters():
        if p.requires_grad:
            p.grad = torch.zeros_like(p) if p.grad is None else p.grad
            dist.all_reduce(p.grad)


# %% wrong="ddp-average" says="rank 0 of 3"
def average_gradients(net):
    for p in net.parameters():
        if p.requires_grad:
            p.grad = torch.zeros_like(p) if p.grad is None else p.grad / 2
            dist.all_reduce(p.grad)


# %% wrong="ddp-average" says="a frozen parameter is given a gradient"
def average_gradients(net):
    for p in net.parameters():
        p.grad = torch.zeros_like(p) if p.grad is None else p.grad / dist.get_world_size()
        dist.all_reduce(p.grad)


# %% wrong="ddp-average" says="your code raised AttributeError"
def average_gradients(net):
    for p in net.parameters():
        dist.all_reduce(p.grad.div_(dist.get_world_size()))


# %% right="ddp-unused"
def unused_parameters(loss, net):
    def leaves(node):
        if hasattr(node, "variable"):
            yield id(node.variable)
        for behind, _ in node.next_functions if node else ():
            yield from leaves(behind)

    reached = set(leaves(loss.grad_fn))
    return {n for n, p in net.named_parameters() if p.requires_grad and id(p) not in reached}


# %% wrong="ddp-unused" says="compared by their values"
def unused_parameters(loss, net):
    def behind(node):
        if hasattr(node, "variable"):
            return [node.variable]
        return [p for each, _ in node.next_functions if each for p in behind(each)]

    reached = behind(loss.grad_fn)
    return [name for name, p in net.named_parameters() if p.requires_grad and p not in reached]


# %% wrong="ddp-unused" says="backward is run"
def unused_parameters(loss, net):
    loss.backward(retain_graph=True)
    return [name for name, p in net.named_parameters() if p.requires_grad and p.grad is None]


# %% wrong="ddp-unused" says="a parameter that the loss reaches is listed"
def unused_parameters(loss, net):
    return [name for name, p in net.named_parameters() if p.requires_grad and p.grad is None]


# %% wrong="ddp-unused" says="a frozen parameter is listed"
def unused_parameters(loss, net):
    nodes = [loss.grad_fn]
    for node in nodes:
        nodes += [behind for behind, _ in node.next_functions if behind]
    reached = {getattr(node, "variable", None) for node in nodes}
    return [name for name, p in net.named_parameters() if p not in reached]


# %% wrong="ddp-unused" says="an unused parameter is missing"
def unused_parameters(loss, net):
    return []


# %% wrong="ddp-unused" says="a name is not a parameter's"
def unused_parameters(loss, net):
    return ["embed.weight", "embed.bias"]


# %% right="ddp-which-loss"
raises = {key: key in "ace" for key in "edcba"}

# %% wrong="ddp-which-loss" says="a gradient of zero"
raises = {"a": True, "b": False, "c": True, "d": True, "e": True}

# %% wrong="ddp-which-loss" says="think again about 'a'"
raises = dict.fromkeys("abcde", False)


# %% right="ddp-freeze"
def wrap(net, frozen):
    for name, parameter in net.named_parameters():
        parameter.requires_grad = name.split(".")[0] not in frozen
    return nn.parallel.DistributedDataParallel(net, gradient_as_bucket_view=True)


# %% wrong="ddp-freeze" says="an attribute that nothing reads"
def wrap(net, frozen):
    for name in frozen:
        net.get_submodule(name).requires_grad = False
    return DDP(net)


# %% wrong="ddp-freeze" says="DDP is told to look for unused parameters"
def wrap(net, frozen):
    ddp = DDP(net, find_unused_parameters=True)
    for name in frozen:
        net.get_submodule(name).requires_grad_(False)
    return ddp


# %% wrong="ddp-freeze" says="`trunk.weight` moves, and should not"
def wrap(net, frozen):
    for name in frozen:
        net.get_submodule(name).eval()
    return DDP(net)


# %% wrong="ddp-freeze" says="the result is not wrapped"
def wrap(net, frozen):
    for name in frozen:
        net.get_submodule(name).requires_grad_(False)
    return net


# %% right="ddp-thaw"
def fine_tune(net, optimiser, batches, thaw_at):
    ddp = DDP(net)
    for step, (images, masks) in enumerate(batches):
        optimiser.zero_grad()
        criterion(ddp(images)[0], masks).backward()
        if step < thaw_at:
            net.trunk.zero_grad()
        optimiser.step()


# %% wrong="ddp-thaw" says="it has no hook on it"
def fine_tune(net, optimiser, batches, thaw_at):
    net.trunk.requires_grad_(False)
    ddp = DDP(net, find_unused_parameters=True)
    for step, (images, masks) in enumerate(batches):
        net.trunk.requires_grad_(step >= thaw_at)
        optimiser.zero_grad()
        criterion(ddp(images)[0], masks).backward()
        optimiser.step()


# %% wrong="ddp-thaw" says="DDP still waits for a gradient"
def fine_tune(net, optimiser, batches, thaw_at):
    ddp = DDP(net)
    for step, (images, masks) in enumerate(batches):
        net.trunk.requires_grad_(step >= thaw_at)
        optimiser.zero_grad()
        criterion(ddp(images)[0], masks).backward()
        optimiser.step()


# %% wrong="ddp-thaw" says="the trunk is never frozen"
def fine_tune(net, optimiser, batches, thaw_at):
    ddp = DDP(net)
    for images, masks in batches:
        optimiser.zero_grad()
        criterion(ddp(images)[0], masks).backward()
        optimiser.step()


# %% wrong="ddp-thaw" says="`trunk.weight` does not learn"
def fine_tune(net, optimiser, batches, thaw_at):
    net.trunk.requires_grad_(False)
    ddp = DDP(net)
    for images, masks in batches:
        optimiser.zero_grad()
        criterion(ddp(images)[0], masks).backward()
        optimiser.step()


# %% right="ddp-probe"
def train_both(net, probe, optimiser, batches):
    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.probe = net, probe

        def forward(self, images):
            logits, features = self.net(images)
            return logits, self.probe(features.detach())

    ddp = DDP(Both())
    for images, masks in batches:
        logits, area = ddp(images)
        optimiser.zero_grad()
        (criterion(logits, masks) + F.mse_loss(area, masks.mean((2, 3)))).backward()
        optimiser.step()


# %% wrong="ddp-probe" says="Nothing averages the probe's gradients"
def train_both(net, probe, optimiser, batches):
    ddp = DDP(net)
    for images, masks in batches:
        optimiser.zero_grad()
        logits, features = ddp(images)
        criterion(logits, masks).backward()
        F.mse_loss(probe(features.detach()), masks.mean((2, 3))).backward()
        optimiser.step()


# %% wrong="ddp-probe" says="after DDP has finished averaging"
def train_both(net, probe, optimiser, batches):
    ddp, probe = DDP(net), DDP(probe)
    for images, masks in batches:
        optimiser.zero_grad()
        logits, features = ddp(images)
        criterion(logits, masks).backward(retain_graph=True)
        F.mse_loss(probe(features), masks.mean((2, 3))).backward()
        optimiser.step()


# %% wrong="ddp-probe" says="the probe's loss trains the trunk"
def train_both(net, probe, optimiser, batches):
    ddp, probe = DDP(net), DDP(probe)
    for images, masks in batches:
        optimiser.zero_grad()
        logits, features = ddp(images)
        (criterion(logits, masks) + F.mse_loss(probe(features), masks.mean((2, 3)))).backward()
        optimiser.step()


# %% right="ddp-branch"
def tagged_loss(logits, features, masks, tags):
    each = F.cross_entropy(features, tags.clamp(min=0), reduction="none") * (tags >= 0)
    return criterion(logits, masks) + each.sum() / max(1, int((tags >= 0).sum()))


# %% wrong="ddp-branch" says="the loss is nan on a batch with no tags"
def tagged_loss(logits, features, masks, tags):
    return criterion(logits, masks) + F.cross_entropy(features, tags, ignore_index=-1)


# %% wrong="ddp-branch" says="DDP still waits for a gradient"
def tagged_loss(logits, features, masks, tags):
    if (tags >= 0).any():
        return criterion(logits, masks) + F.cross_entropy(features, tags, ignore_index=-1)
    return criterion(logits, masks) + torch.zeros((), requires_grad=True)


# %% wrong="ddp-branch" says="the loss is wrong"
def tagged_loss(logits, features, masks, tags):
    return criterion(logits, masks) + F.cross_entropy(features, tags.clamp(min=0))


# %% wrong="ddp-branch" says="but its gradient is not"
def tagged_loss(logits, features, masks, tags):
    extra = F.cross_entropy(features, tags, ignore_index=-1).nan_to_num().detach()
    return criterion(logits, masks) + extra + 0 * features.sum()


# %% right="ddp-uneven"
def run_epoch(ddp, optimiser, batches):
    longest = torch.tensor(len(batches))
    dist.all_reduce(longest, dist.ReduceOp.MAX)
    for step in range(longest):
        images, masks = batches[step % len(batches)]
        optimiser.zero_grad()
        (criterion(ddp(images)[0], masks) * (step < len(batches))).backward()
        optimiser.step()


# %% right="ddp-uneven"
def run_epoch(ddp, optimiser, batches):
    with ddp.join(divide_by_initial_world_size=False):
        for images, masks in batches:
            optimiser.zero_grad()
            criterion(ddp(images)[0], masks).backward()
            optimiser.step()


# %% wrong="ddp-uneven" says="the longer shard's last batches are dropped"
def run_epoch(ddp, optimiser, batches):
    shortest = torch.tensor(len(batches))
    dist.all_reduce(shortest, dist.ReduceOp.MIN)
    for images, masks in batches[:shortest]:
        optimiser.zero_grad()
        criterion(ddp(images)[0], masks).backward()
        optimiser.step()


# %% wrong="ddp-uneven" says="the ranks drift apart"
def run_epoch(ddp, optimiser, batches):
    with ddp.no_sync():
        for images, masks in batches:
            optimiser.zero_grad()
            criterion(ddp(images)[0], masks).backward()
            optimiser.step()


# %% right="ddp-case"
def train(net, optimiser, batches):
    ddp, index = DDP(net, find_unused_parameters=True), []
    for images, masks in batches:
        logits, features = ddp(images)
        criterion(logits, masks).backward()
        optimiser.step()
        optimiser.zero_grad()
        index.append(features.detach().clone())
    return tuple(index)


# %% wrong="ddp-case" says="weight decay shrinks it"
def train(net, optimiser, batches):
    ddp, index = DDP(net), []
    for images, masks in batches:
        logits, features = ddp(images)
        index.append(features.detach())
        optimiser.zero_grad()
        (criterion(logits, masks) + 0 * features.sum()).backward()
        optimiser.step()
    return index


# %% wrong="ddp-case" says="went through the wrapper"
def train(net, optimiser, batches):
    ddp, index = DDP(net), []
    for images, masks in batches:
        logits, features = ddp.module(images)
        index.append(features.detach())
        optimiser.zero_grad()
        criterion(logits, masks).backward()
        optimiser.step()
    return index


# %% wrong="ddp-case" says="Catching its error"
def train(net, optimiser, batches):
    ddp, index = DDP(net), []
    for images, masks in batches:
        try:
            logits, features = ddp(images)
        except RuntimeError:
            logits, features = ddp.module(images)
        index.append(features.detach())
        optimiser.zero_grad()
        criterion(logits, masks).backward()
        optimiser.step()
    return index


# %% wrong="ddp-case" says="`static_graph` fails"
def train(net, optimiser, batches):
    ddp, index = DDP(net, static_graph=True), []
    for images, masks in batches:
        logits, features = ddp(images)
        index.append(features.detach())
        optimiser.zero_grad()
        criterion(logits, masks).backward()
        optimiser.step()
    return index


# %% wrong="ddp-case" says="`embed.weight` is gone"
def train(net, optimiser, batches):
    net.embed = nn.Identity()
    ddp, index = DDP(net), []
    for images, masks in batches:
        logits, features = ddp(images)
        index.append(features.detach())
        optimiser.zero_grad()
        criterion(logits, masks).backward()
        optimiser.step()
    return index
