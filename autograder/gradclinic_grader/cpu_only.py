"""An IPython extension for nbgrader's own kernels: in every cell, each GPU means the CPU.

Teachers' saved nbgrader_config.py files name this module, so it keeps its name.
"""

from contextlib import ExitStack

from gradclinic.parallel.typed_gpus import gpus_mean_cpu

_until_the_kernel_ends = ExitStack()


def load_ipython_extension(shell: object) -> None:
    _until_the_kernel_ends.enter_context(gpus_mean_cpu())
