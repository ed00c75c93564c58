"""Run a solved lesson, and write a transcript and its pictures to a folder, for proofreading.

python tests/lessons/preview.py 03_inplace_versions FOLDER

Pictures become PNG files too where rsvg-convert is installed.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from gradclinic_grader.authoring.notebooks import solved_notebook
from lessons.harness import execute, source


def main(name, folder):
    folder = Path(folder).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    os.environ["GRADCLINIC_PROGRESS"] = str(folder / "progress.jsonl")
    book = execute(solved_notebook(source(name)), folder, allow_errors=True)
    lines, pictures = [], 0
    for cell in book.cells:
        lines.append(cell.source if cell.cell_type == "markdown" else f"```\n{cell.source}\n```")
        for output in cell.get("outputs", []):
            data = output.get("data", {})
            text = output.get("text") or data.get("text/plain", "")
            if output.output_type == "error":
                text = "ERROR " + re.sub(r"\x1b\[[\d;]*m", "", "\n".join(output.traceback))
            if "image/svg+xml" in data:
                pictures += 1
                path = folder / f"{name[:2]}-{pictures}.svg"
                path.write_text(data["image/svg+xml"], encoding="utf-8")
                if shutil.which("rsvg-convert"):
                    subprocess.run(["rsvg-convert", "-o", path.with_suffix(".png"), path])
                text += f" {path.name}"
            label = "STDERR" if output.get("name") == "stderr" else ""
            lines += [f"{label}| {line}" for line in text.splitlines()]
    (folder / f"{name}.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
    print(f"{folder / name}.txt and {pictures} pictures")


if __name__ == "__main__":
    main(*sys.argv[1:])
