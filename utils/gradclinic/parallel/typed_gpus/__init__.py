"""Run code that names a GPU on the CPU, so that it does the same on every machine.

A torch function mode (`mode`) turns each GPU that a call names into the CPU, and borrows the
tensors that are on a real GPU already (`loans`). What no mode sees gets a stand-in (`context`).
Inside a simulation of virtual GPUs, devices are the subject, so all of this steps aside.
"""

from gradclinic.parallel.typed_gpus.context import gpus_mean_cpu, is_on

__all__ = ["gpus_mean_cpu", "is_on"]
