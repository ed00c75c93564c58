"""Run a function from a notebook cell in several real processes of one process group.

    the caller                  the server                      each rank
    running.py, launcher.py --> server.py, with torch loaded -> rank.py

They meet in one temporary folder (`folder.py`), which needs no port and no shared memory.
"""

from gradclinic.parallel.ranks.failures import RankError
from gradclinic.parallel.ranks.running import run_ranks

__all__ = ["RankError", "run_ranks"]
