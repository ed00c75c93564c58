"""Checks and hints for lesson 04."""

# Importing a module declares its exercises, so these stand in the notebook's order.
# isort: off
from gradclinic.exercises.dataparallel import steps, crossing, state, case  # noqa: F401
