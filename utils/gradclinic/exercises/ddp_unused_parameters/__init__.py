"""Checks and hints for lesson 05."""

# Importing a module declares its exercises, so these stand in the notebook's order.
# isort: off
from gradclinic.exercises.ddp_unused_parameters import averaging, unused, drift, hangs, case  # noqa: F401
