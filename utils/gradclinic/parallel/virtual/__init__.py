"""Several GPUs on a machine that has fewer, so that torch's own DataParallel code can run.

A virtual GPU is a label on a tensor's storage (`places`). A torch function mode (`mode`) passes
labels from inputs to outputs, and refuses to mix them as CUDA would (`mixing`). The few functions
of torch that need real hardware get stand-ins (`copies`, `cuda_api`, `reach`, `saving`).
"""

from gradclinic.parallel.virtual.context import simulated_gpus, virtual_gpus

__all__ = ["simulated_gpus", "virtual_gpus"]
