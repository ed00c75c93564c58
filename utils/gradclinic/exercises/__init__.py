"""One module a lesson: each exercise's check and hints. See docs/writing-exercises.md."""

import os

# A teacher's own checks, for kernels that neither `release` nor `grade` has prepared.
if _folder := os.environ.get("GRADCLINIC_CHECKS"):
    __path__.append(os.path.abspath(_folder))
