"""The first cell of a Colab notebook, beside `pip install` of the same library.

python benchmarks/colab_set_up.py

Both run in a fresh environment with Colab's packages, and fetch from the index with no cache.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nbformat

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from colab.runtime import make_runtime
from gradclinic_grader.commands import main

LESSON = "00_start_here"


def seconds(command: list[str | Path], home: Path) -> float:
    environment = os.environ | {"HOME": str(home), "PIP_NO_CACHE_DIR": "1"}
    start = time.perf_counter()
    subprocess.run(command, env=environment, check=True, capture_output=True)
    return time.perf_counter() - start


def measure(folder: Path) -> None:
    python = make_runtime(folder / "runtime")
    for command in ("colab", "release"):
        main([command, "--out", str(folder / command), "--lesson", LESSON])
    notebook = nbformat.read(folder / "colab" / f"{LESSON}.ipynb", as_version=4)
    cell = folder / "first_cell.py"
    cell.write_text(notebook.cells[0].source, encoding="utf-8")
    first, again = seconds([python, cell], folder), seconds([python, cell], folder)
    peer = seconds([python, "-m", "pip", "install", *folder.glob("release/*.whl")], folder)
    print("| first cell | run again | `pip install` | ratio |\n|--:|--:|--:|--:|")
    print(f"| {first:.1f} s | {again:.1f} s | {peer:.1f} s | {peer / first:.1f}× |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(scratch))
