"""Run students' cells in IPython, quickly, within limits, and apart from the teacher's machine.

The modules here run in the grader. Those in `inside` run in the warm parent and in the kernels
that it forks, and those in `isolation` shut each kernel in. None of them imports nbgrader.
"""
