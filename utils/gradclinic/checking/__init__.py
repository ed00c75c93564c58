"""Judging answers. A module of checks needs only the three names below."""

from gradclinic.checking import expect
from gradclinic.checking.catalogue import Lesson
from gradclinic.checking.miss import Miss

__all__ = ["Lesson", "Miss", "expect"]
