"""The far side of the pipe: the warm parent, and the kernels that it forks."""
