"""Checks and hints for lesson 01."""

# Importing a module declares its exercises, so these stand in the notebook's order.
# isort: off
from gradclinic.exercises.computation_graphs import reading, lifetimes, gradients, engine, case  # noqa: F401
