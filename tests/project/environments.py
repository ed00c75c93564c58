"""A fresh venv in a moment: it borrows this one's packages, but only what its extras bring."""

import os
import site
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def declared(*extras):
    """What pyproject.toml itself requires with these extras, by name."""
    found = {canonicalize_name(r.name): r for r in map(Requirement, PROJECT["dependencies"])}
    for extra in extras:
        for requirement in map(Requirement, PROJECT["optional-dependencies"][extra]):
            if requirement.name == "gradclinic":
                found |= declared(*requirement.extras)
            else:
                found[canonicalize_name(requirement.name)] = requirement
    return found


def _brought_by(extras):
    seen, waiting = set(), [Requirement("pip"), *declared(*extras).values()]
    while waiting:
        requirement = waiting.pop()
        name = canonicalize_name(requirement.name)
        for extra in {"", *requirement.extras}:
            if (name, extra) not in seen:
                seen.add((name, extra))
                lines = [r for d in metadata.distributions(name=name) for r in d.requires or ()]
                needs = map(Requirement, lines)
                waiting += [r for r in needs if not r.marker or r.marker.evaluate({"extra": extra})]
    return {name for name, _ in seen}


def _entries(distribution):
    record = (distribution.read_text("RECORD") or "").splitlines()
    return {line.partition("/")[0].partition(",")[0] for line in record}


class Environment:
    def __init__(self, folder, *extras):
        venv.create(folder, symlinks=os.name != "nt")
        paths = sysconfig.get_paths("venv", vars={"base": folder, "platbase": folder})
        self.folder = folder
        self.packages, self.scripts = Path(paths["purelib"]), Path(paths["scripts"])
        self.python = self.scripts / ("python.exe" if os.name == "nt" else "python")
        self.borrow(*extras)

    def borrow(self, *extras):
        brought, wanted, unwanted = _brought_by(extras), set(), {"__pycache__"}
        for each in metadata.distributions():
            (wanted if canonicalize_name(each.name) in brought else unwanted).update(_entries(each))
        unwanted -= wanted - {"__pycache__"}
        for folder in filter(Path.is_dir, map(Path, site.getsitepackages())):
            for entry in folder.iterdir():
                if entry.name not in unwanted and "gradclinic" not in entry.name:
                    _link(self.packages / entry.name, entry)
        if "jupyterlab" in brought:  # its pages and settings lie outside its package
            for name in ("share", "etc"):
                _link(self.folder / name, Path(sys.prefix, name))

    def variables(self):
        ours = {"PATH": f"{self.scripts}{os.pathsep}{os.defpath}", "PYTHONUTF8": "1"}
        return {k: v for k, v in os.environ.items() if k != "PYTHONPATH"} | ours

    def run(self, program, *arguments, cwd, status=0):
        """What one of this environment's programs says, once it has ended with `status`."""
        done = subprocess.run(
            [self.scripts / program, *map(str, arguments)],
            cwd=cwd,
            env=self.variables(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            timeout=900,
        )
        assert done.returncode == status, done.stdout
        return done.stdout


def _link(link, target):
    if not link.is_symlink():
        try:
            link.symlink_to(target, target.is_dir())
        except OSError as error:
            pytest.skip(f"needs symbolic links: {error}")
