"""Each solved lesson's time, from starting its kernel to its last cell, and its peak memory.

python benchmarks/lessons.py [NAME]...
"""

import os
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import nbformat
import psutil
from nbclient import NotebookClient

SOLUTIONS = Path(__file__).resolve().parents[1] / "solutions"


class PeakMemory(threading.Thread):
    """Samples the kernel's resident memory, and that of all processes, shared pages once."""

    def __init__(self) -> None:
        super().__init__()
        self.kernel = self.total = 0
        self.finished = threading.Event()

    def run(self) -> None:
        me = psutil.Process()
        while not self.finished.wait(0.25):
            with suppress(psutil.Error):
                self.kernel = max([self.kernel, *(p.memory_info().rss for p in me.children())])
                family = [p.memory_full_info() for p in me.children(recursive=True)]
                self.total = max(self.total, sum(getattr(m, "pss", m.uss) for m in family))


def measure(path: Path) -> str:
    book, memory = nbformat.read(path, as_version=4), PeakMemory()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["GRADCLINIC_PROGRESS"] = str(Path(folder, "progress.jsonl"))
        memory.start()
        start = time.perf_counter()
        try:
            NotebookClient(book, timeout=300, resources={"metadata": {"path": folder}}).execute()
        finally:
            seconds = time.perf_counter() - start
            memory.finished.set()
            memory.join()
    return f"| {path.stem} | {seconds:.1f} | {memory.kernel / 1e6:.0f} | {memory.total / 1e6:.0f} |"


if __name__ == "__main__":
    print("| lesson | seconds | kernel, MB | with its child processes, MB |\n|---|--:|--:|--:|")
    for notebook in sorted(SOLUTIONS.glob("*.ipynb")):
        if notebook.stem in sys.argv[1:] or not sys.argv[1:]:
            print(measure(notebook), flush=True)
