"""Record what autograd does in one process, without changing it and without keeping a graph alive.

`recorder` puts the mode of `calls` and the patches of `taps` on torch, and `record` gathers the
ledgers that they fill: `writes`, `cuts`, `leaves`, `modules` and the labels of `graphs`.
Nothing here judges; the rules do.
"""
