"""All that the ranks know of torch's private API."""

import contextlib
import importlib

# DistributedDataParallel and the optimisers import these on first use, which takes seconds.
_IMPORTED_LATE = ("torch._dynamo", "torch.profiler._cupti_monitor")


def import_what_training_needs() -> None:
    """Import them once in the server, and before any rank's time starts to run."""
    for name in _IMPORTED_LATE:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
