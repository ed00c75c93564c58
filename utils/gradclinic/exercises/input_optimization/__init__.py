"""Checks and hints for lesson 06."""

# Importing a module declares its exercises, so these stand in the notebook's order.
# isort: off
from gradclinic.exercises.input_optimization import freezing, searching, methods, case  # noqa: F401
