"""Checks and hints for lesson 07."""

# Importing a module declares its exercises, so these stand in the notebook's order.
# isort: off
from gradclinic.exercises.out_arguments import fixes, choices, functions, case  # noqa: F401
