"""Where the lessons that come with this copy of gradclinic are."""

from pathlib import Path


def notebooks_folder() -> Path:
    """The learner's edition: inside the package in a wheel, at the top of a checkout."""
    package = Path(__file__).resolve().parent
    packaged = package / "notebooks"
    return packaged if packaged.is_dir() else package.parents[1] / "notebooks"
