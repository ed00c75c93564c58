"""Random programs with one in-place write, judged by an oracle that knows nothing of ours."""

from hypothesis import example, given, settings
from hypothesis import strategies as st

from watched_programs import run

OPERATIONS = [
    *(f"{{a}}.{name}()" for name in ("exp", "tanh", "sigmoid", "relu", "sin", "clone", "neg")),
    "{a}.softmax(1)",
    "{a}.t()",
    "{a}.view_as({a})",
    "{a}.detach()",
    "{a} * 2",
    "{a} ** 2",
    "{a} + {b}",
    "{a} * {b}",
    "{a} @ {b}",
    "{a} / ({b} * {b} + 1)",
    "torch.maximum({a}, {b})",
    "torch.cat([{a}[:2], {b}[2:]])",
    "F.layer_norm({a}, [4])",
    "F.linear({a}, {b})",
    "{a}[:, :1] * {b}",
    "{a}[2:].square().repeat(2, 1)",
]
WRITES = [
    "{a} += 1",
    "{a}.mul_({b})",
    "{a}.relu_()",
    "{a}[0] = 3",
    "{a}[:, 1:3].sub_(1)",
    "{a}.detach().mul_(2)",
    "with torch.no_grad(): {a}.add_(1)",
    "{a}.data.mul_(2)",
    "{a}.data.mul_(1)",
    "{a}.data[:, 3] = 7",
    "{a}.data[0].zero_()",
    "{a}.data.clamp_(-1, 1)",
    "{a}.data = {a}.data + 1",
    "{a}.detach().numpy()[1] += 1",
    "{a}.detach().numpy()[:] *= 1",
]
START = [
    "t0 = torch.randn(4, 4, requires_grad=True)",
    "t1 = torch.randn(4, 4)",
    "t2 = t0 + t1",
]

# The oracle copies what each node has saved just before the write, and compares at the end.
ORACLE = """
def saved_behind(*tensors):
    found, waiting = {}, [t.grad_fn for t in tensors]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in found:
            values = [getattr(node, name) for name in dir(node) if name.startswith("_saved_")]
            found[node] = [v.detach().clone() for v in values if isinstance(v, torch.Tensor)]
            waiting += [source for source, _ in node.next_functions]
    return found

def has_changed(before, after):
    pairs = (pair for node in after if node in before for pair in zip(before[node], after[node]))
    return any(old.numpy().tobytes() != new.numpy().tobytes() for old, new in pairs)
"""


@st.composite
def programs(draw):
    """The lines of a program, and the index of its write."""
    lines, size = list(START), draw(st.integers(2, 7))
    position = draw(st.integers(1, size))

    def fill(template, count):
        names = st.integers(0, count - 1).map(lambda back: f"t{count - 1 - back}")
        return template.format(a=draw(names), b=draw(names))

    for index in range(3, 3 + size):
        lines.append(f"t{index} = " + fill(draw(st.sampled_from(OPERATIONS)), index))
    write = 3 + position
    lines.insert(write, fill(draw(st.sampled_from(WRITES)), write))
    terms = draw(st.sets(st.integers(3, 2 + size))) | {2, 2 + size}
    lines.append("loss = " + " + ".join(f"t{index}.sum()" for index in sorted(terms)))
    return lines, write


def is_harmful(lines, write):
    earlier = ", ".join(f"t{index}" for index in range(write))
    judged = [ORACLE, *lines[:write], f"before = saved_behind({earlier})", *lines[write:]]
    if run("\n".join([*lines, "loss.backward()"]), watched=False).error:
        return True
    judged.append("changed = has_changed(before, saved_behind(loss))")
    return run("\n".join(judged), watched=False).variables["changed"]


@settings(max_examples=300)
@given(programs())
@example(([*START, "t3 = t2[:2].exp()", "t3.data[0] = 5", "loss = t3.sum()"], 4))
def test_the_write_is_named_exactly_when_it_does_harm(program):
    lines, write = program
    findings = run("\n".join([*lines, "loss.backward()"])).findings
    expected = [write + 1] if is_harmful(lines, write) else []
    assert [finding.place.line for finding in findings] == expected, "\n".join(lines)
