"""Checks and hints for lesson 05."""

from gradclinic.exercises.ddp_unused_parameters.checks import lesson

__all__ = ["lesson"]
