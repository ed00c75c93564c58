"""Damage each solution in small ways, and list the mutants that its check still passes.

python tests/lessons/mutants.py 03_inplace_versions [EXERCISE]...

A survivor either behaves just as the solution does, or shows a hole in the check.
"""

import ast
import copy
import difflib
import signal
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from lessons.harness import source, verdict

FLIPS = {
    **{ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Div, ast.Div: ast.Mult},
    **{ast.Lt: ast.GtE, ast.Gt: ast.LtE, ast.LtE: ast.Gt, ast.GtE: ast.Lt, ast.Eq: ast.NotEq},
    **{ast.NotEq: ast.Eq, ast.Is: ast.IsNot, ast.IsNot: ast.Is, ast.In: ast.NotIn},
    **{ast.NotIn: ast.In, ast.And: ast.Or, ast.Or: ast.And},
}
REMOVABLE = {"detach", "clone", "item", "requires_grad_", "cpu", "unsqueeze", "eval"}
SECONDS = 60


def variants(node):
    """What may stand in the place of `node`."""
    if type(node) in FLIPS:
        yield FLIPS[type(node)]()
    if isinstance(node, ast.Assign | ast.AugAssign | ast.Expr) and not is_docstring(node):
        yield ast.Pass()
    if isinstance(node, ast.With):
        yield ast.If(ast.Constant(True), node.body, [])
    if isinstance(node, ast.UnaryOp):
        yield node.operand
    if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
        yield ast.Constant(not node.value if isinstance(node.value, bool) else node.value + 1)
    if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in REMOVABLE:
        yield node.func.value
    elif isinstance(node, ast.Call | ast.BinOp):
        yield ast.Call(ast.Attribute(node, "detach"), [], [])


def is_docstring(node):
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


class Replace(ast.NodeTransformer):
    def __init__(self, place, new):
        self.place, self.new, self.seen = place, new, []

    def visit(self, node):
        self.seen.append(node)
        return self.new if len(self.seen) == self.place + 1 else self.generic_visit(node)


def mutants(code):
    survey = Replace(-2, None)
    tree = survey.visit(ast.parse(code))
    for place, node in enumerate(survey.seen):
        for new in variants(node):
            yield ast.unparse(Replace(place, new).visit(copy.deepcopy(tree)))


def survives(name, exercise, code):
    def give_up(*_):
        raise TimeoutError

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(SECONDS)
    try:
        return verdict(name, exercise, code).passed
    except Exception:
        return False
    finally:
        signal.alarm(0)


def main(name, *only):
    tried = survivors = 0
    for cell in source(name).with_role("answer"):
        if only and cell.exercise not in only:
            continue
        original = ast.unparse(ast.parse(cell.text)).splitlines()
        for code in dict.fromkeys(mutants(cell.text)):
            tried += 1
            if survives(name, cell.exercise, code):
                survivors += 1
                changes = difflib.ndiff(original, code.splitlines())
                print(cell.exercise, *(line for line in changes if line[0] in "+-"), sep="\n  ")
    print(f"{name}: {tried} mutants tried, {survivors} survive")


if __name__ == "__main__":
    main(*sys.argv[1:])
