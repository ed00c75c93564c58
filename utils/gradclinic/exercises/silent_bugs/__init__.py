"""Checks and hints for lesson 09."""

# Importing a module declares its exercises, so these stand in the notebook's order.
# isort: off
from gradclinic.exercises.silent_bugs import faults, habits, case  # noqa: F401
