"""Answers as someone with a GPU types them. A wrong one must be told what it would be without."""

from lessons.harness import source


def typed(lesson, exercise, *changes, first="", broken=False):
    """The solution, or the starter, with a GPU typed in. `first` is a line above it."""
    [cell] = [cell for cell in source(lesson).with_role("answer") if cell.exercise == exercise]
    plain = code = cell.starter if broken else cell.text
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert old in code, (exercise, old)
        code = code.replace(old, new)
    return lesson, exercise, plain, f"{first}\n{code}"


START, GRAPHS, DETACH = "00_start_here", "01_computation_graphs", "02_detach"
DDP, INPUT, OUT = "05_ddp_unused_parameters", "06_input_optimization", "07_out_arguments"
LOADERS, SILENT, CAPSTONE = "08_uneven_batches", "09_silent_bugs", "10_capstone"

IN_ONE_PROCESS = {
    "a method": typed(START, "start-cut", "w * x + b", "w * x.cuda() + b"),
    "a number": typed(START, "start-cut", "w * x + b", "w * x.to(0) + b.to(torch.device(0))"),
    "a Mac's": typed(START, "start-cut", "w * x + b", "w * x.to('mps') + b"),
    "DEVICE": typed(START, "start-cut", "w * x + b", "w * x.to(DEVICE) + b"),
    "an old type": typed(
        START,
        "start-cut",
        "w * x",
        "w * x.type('torch.cuda.FloatTensor') * torch.cuda.FloatTensor([1])",
    ),
    "a global tensor": typed(
        START, "start-cut", "w * x", "w * x * ONE", first="ONE = torch.ones(1, device=DEVICE)"
    ),
    "a global result": typed(
        START,
        "start-cut",
        *("w * x", "w * x * ONE"),
        first="ONE = torch.zeros(1, device=DEVICE, requires_grad=True).add(1)",
    ),
    "a global module": typed(
        START,
        "start-cut",
        *("w * x", "w * x * same(torch.ones(1))"),
        first="same = torch.nn.PReLU().to(DEVICE)",
    ),
    "a global generator": typed(
        START,
        "start-cut",
        *("w * x", "w * x + 0 * torch.rand(1, generator=dice, device=DEVICE)"),
        first="dice = torch.Generator(DEVICE)",
    ),
    "a factory": typed(GRAPHS, "graph-jacobian", "y.device", "'cuda:0'"),
    "a default device": typed(
        GRAPHS,
        "graph-jacobian",
        *(
            "    picks =",
            "    with torch.device('cuda'):\n        picks =",
            ", device=y.device",
            "",
        ),
    ),
    "a module": typed(
        DETACH,
        "detach-cache",
        *("backbone(batch)", "backbone.to('cuda')(batch.pin_memory().cuda(non_blocking=True))"),
    ),
    "calls of torch.cuda": typed(
        DETACH,
        "detach-remember",
        "    return",
        "    with torch.cuda.device(torch.cuda.current_device()):\n"
        "        torch.cuda.synchronize()\n    return",
    ),
    "DataParallel": typed(
        DETACH, "detach-target", "online(states)", "nn.DataParallel(online.cuda())(states)"
    ),
    "a leaf": typed(INPUT, "input-case", "device=where", "device='cuda'"),
    "a backward": typed(
        OUT,
        "out-backward",
        "grad_taken.new_zeros(ctx.shape)",
        "torch.zeros(ctx.shape).cuda().to(grad_taken.dtype)",
    ),
    "a new layer": typed(
        SILENT, "silent-replaced", ", device=model.head.weight.device)", ").cuda()"
    ),
    "a loader's batches": typed(
        LOADERS, "loader-graph", "encoder(inputs)", "encoder(inputs.cuda())"
    ),
    "a worker": typed(
        LOADERS,
        "loader-noise",
        *("torch.randn(row.shape)", "torch.randn(row.shape, device='cuda') * ONE"),
        first="from gradclinic import device\nONE = torch.ones(1, device=device())",
    ),
    "a wrong answer": typed(START, "start-cut", "w * x", "w * x.cuda()", broken=True),
    "a wrong leaf": typed(GRAPHS, "graph-case", "x.device", "'cuda'", broken=True),
    "a wrong worker": typed(
        LOADERS, "loader-noise", "return row +", "return row.cuda() +", broken=True
    ),
}

IN_RANKS = {
    "device_ids": typed(
        DDP,
        "ddp-case",
        "    ddp = DDP(net)",
        "    torch.cuda.set_device(rank := dist.get_rank())\n"
        "    ddp = DDP(net.to(rank), device_ids=[rank], output_device=rank)",
        *("ddp(images)", "ddp(images.cuda())"),
    ),
    "a global tensor in ranks": typed(
        DDP,
        "ddp-average",
        *("torch.zeros_like(parameter)", "torch.zeros(parameter.shape, device=DEVICE) * ONE"),
        first="ONE = torch.ones(1, device=DEVICE)",
    ),
    "a count in ranks": typed(CAPSTONE, "capstone-loss", "present.sum()", "present.sum().cuda()"),
    "a wrong answer in ranks": typed(
        DDP, "ddp-freeze", "DDP(net)", "DDP(net.cuda(), [0])", broken=True
    ),
}
