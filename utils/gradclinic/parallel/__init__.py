"""Several GPUs, and several processes, on a machine that has neither to spare."""
