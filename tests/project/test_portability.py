"""What would work on Linux and fail on Windows, as far as the source shows it."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FOLDERS = ("utils", "autograder", "solutions/source")
SOURCES = [ROOT / "start.py", *(p for name in FOLDERS for p in (ROOT / name).rglob("*.py"))]
ONLY_ON_LINUX = ("kernels.isolation", "kernels.inside.warm_parent")


def takes_the_locales_encoding(call):
    name = ast.unparse(call.func)
    keywords = {keyword.arg for keyword in call.keywords}
    if "encoding" in keywords:
        return False
    if name.endswith((".read_text", ".write_text")):
        return len(call.args) == name.endswith(".write_text")
    if name.startswith("subprocess."):
        return "text" in keywords and "errors" not in keywords
    modes = [*call.args, *(keyword.value for keyword in call.keywords if keyword.arg == "mode")]
    modes = [mode.value for mode in modes if isinstance(mode, ast.Constant)]
    is_binary = any(mode in ("rb", "wb", "ab", "xb", "r+b") for mode in modes)
    is_path = name.endswith(".open") and (not call.args or modes[:1] in (["r"], ["w"], ["a"]))
    return (
        name in ("open", "os.fdopen") or is_path and "fileobj" not in keywords
    ) and not is_binary


def such_calls(source):
    calls = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call))
    return [ast.unparse(call) for call in calls if takes_the_locales_encoding(call)]


@pytest.mark.parametrize("code", ["open(p)", "p.open('w')", "p.read_text()", "p.write_text(t)"])
def test_a_call_without_an_encoding_is_noticed(code):
    assert such_calls(code) == [code]


def test_no_text_file_is_read_or_written_in_the_locales_encoding():
    found = {path: such_calls(path.read_text(encoding="utf-8")) for path in SOURCES}
    assert {path: calls for path, calls in found.items() if calls} == {}


@pytest.mark.slow
def test_every_module_but_the_isolation_loads_without_posix_modules():
    # Torch and the other libraries choose by sys.platform, so only our own imports are refused.
    program = f"""
import builtins, importlib, pkgutil, gradclinic, gradclinic_grader
def refusing(name, globals=None, *rest, real=builtins.__import__, **options):
    is_ours = (globals or {{}}).get("__name__", "").startswith("gradclinic")
    assert not (is_ours and name in ("fcntl", "grp", "pty", "pwd", "resource", "termios")), name
    return real(name, globals, *rest, **options)
builtins.__import__ = refusing
def load(package):
    for _, name, has_more in pkgutil.iter_modules(package.__path__, package.__name__ + "."):
        if not name.endswith(("__main__", *{ONLY_ON_LINUX})):
            module = importlib.import_module(name)
            has_more and load(module)
load(gradclinic), load(gradclinic_grader)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
