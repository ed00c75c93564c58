"""A lesson as its students were given it, indexed so that a stray cell can be recognised."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from nbformat import NotebookNode

from gradclinic_grader.course import Lesson
from gradclinic_grader.submissions.notebook_file import NotebookFile
from gradclinic_grader.submissions.python_code import Code, analyse

HEADING = re.compile(r"^# ?Exercise: *([a-z][a-z0-9-]*)", re.MULTILINE)
_CHECK_CALL = re.compile(r"""\bcheck\(\s*["']([a-z][a-z0-9-]*)["']""")


@dataclass(frozen=True, eq=False)
class Slot:
    """One of our cells."""

    index: int
    node: NotebookNode
    role: str
    exercise: str
    code: Code


@dataclass(frozen=True, eq=False)
class Exercise:
    id: str
    answer: Slot
    test: Slot
    checked: str  # the code that the test hands to `check`: nearly always one name
    names: frozenset[str]  # what an answer has to define


class Outline:
    def __init__(self, lesson: Lesson) -> None:
        self.lesson = lesson
        self.slots = [_slot(index, node) for index, node in enumerate(lesson.learner.cells)]
        tests = {slot.exercise: slot for slot in self.slots if slot.role == "test"}
        self.exercises = {
            slot.exercise: _exercise(slot, tests[slot.exercise])
            for slot in self.slots
            if slot.role == "answer"
        }
        self.by_id = {slot.node.id: slot for slot in self.slots}
        self.by_text: dict[str, list[Slot]] = {}
        for slot in self.slots:
            self.by_text.setdefault(squeezed(slot.node.source), []).append(slot)
        #: Every statement that we wrote, and so is no student's work.
        self.given = {meaning for slot in self.slots for meaning in slot.code.meaning}
        self.prose = {
            squeezed(line)
            for slot in self.slots
            if slot.node.cell_type == "markdown"
            for line in slot.node.source.split("\n")
        }


def recognise(notebook: NotebookFile, outlines: Sequence[Outline]) -> list[Outline]:
    """The lesson that a notebook is, by its content; several if they were pasted into one."""
    code = "\n".join(cell.source for cell in notebook.cells)
    named = {*HEADING.findall(code), *_CHECK_CALL.findall(code)}
    named |= {cell.grade_id.removesuffix("-answer") for cell in notebook.cells}
    defined = set(re.findall(r"^(?:def|class) +(\w+)", code, re.MULTILINE))
    texts = {squeezed(cell.source) for cell in notebook.cells if 40 < len(cell.source) < 20_000}

    def evidence(outline: Outline) -> int:
        exercises = outline.exercises.values()
        return (
            3 * len(named & outline.exercises.keys())
            + sum(bool(exercise.names & defined) for exercise in exercises)
            + len(texts & outline.by_text.keys())
            + 2 * (notebook.lesson == outline.lesson.name)
        )

    best = max(outlines, key=evidence, default=None)
    if best is None or evidence(best) < 2:
        return []
    return [
        outline
        for outline in outlines
        if outline is best or 2 * len(named & outline.exercises.keys()) > len(outline.exercises)
    ]


def squeezed(text: str) -> str:
    return " ".join(text.split())


def _slot(index: int, node: NotebookNode) -> Slot:
    about = node.metadata.gradclinic
    code = analyse(node.source if node.cell_type == "code" else "")
    return Slot(index, node, about.role, about.get("exercise", ""), code)


def _exercise(answer: Slot, test: Slot) -> Exercise:
    checked = next((each.check[1] for each in test.code.statements if each.check), "")
    names = (test.code.uses - {"check"}) & answer.code.binds or answer.code.binds
    return Exercise(answer.exercise, answer, test, checked, names)
