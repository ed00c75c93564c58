"""Run JupyterLab on the learner's folder, with this Python as its kernel."""

import json
import os
import sysconfig
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import quote

from ipykernel.kernelspec import write_kernel_spec
from jupyterlab.labapp import LabApp

# Or a question about Jupyter's news covers a corner of the first lesson.
_PAGE = {"disabledExtensions": {"@jupyterlab/apputils-extension:announcements": True}}


def serve(notebook: Path, options: list[str]) -> None:
    """Serve the folder of `notebook`, open at it, until the user stops the server."""
    with TemporaryDirectory(prefix="gradclinic-lab-") as data:
        # The lessons ask for the kernel "python3". Many users have registered another
        # environment under that name, and Jupyter looks in JUPYTER_PATH first.
        write_kernel_spec(Path(data, "kernels", "python3"))
        _put_first("JUPYTER_PATH", data)
        Path(data, "labconfig").mkdir()
        Path(data, "labconfig", "page_config.json").write_text(json.dumps(_PAGE), encoding="utf-8")
        _put_first("JUPYTER_CONFIG_PATH", data)
        # So that `!pip` in a cell, and `gradclinic` in a terminal, are this environment's.
        _put_first("PATH", sysconfig.get_path("scripts"))
        LabApp.launch_instance(argv=jupyter_arguments(notebook, options))


def jupyter_arguments(notebook: Path, options: list[str]) -> list[str]:
    """Our settings, then the user's. Jupyter refuses one given twice, so ours give way."""
    given = " ".join(options).replace("-", "_")
    arguments = [f"--ServerApp.root_dir={notebook.parent}"]
    if "default_url" not in given:
        arguments.append(f"--LabApp.default_url=/lab/tree/{quote(notebook.name)}")
    # In a container there is often no other user, and Jupyter would refuse to start.
    if hasattr(os, "geteuid") and os.geteuid() == 0 and "allow_root" not in given:
        arguments.append("--allow-root")
    return arguments + options


def _put_first(variable: str, folder: str) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, [folder, os.environ.get(variable)]))
