"""`check`, `hint` and `progress`: the learner's view of the exercises."""

from collections import Counter
from html import escape

from gradclinic.checking import failed_demos, progress_file
from gradclinic.checking.catalogue import Lesson, UnknownExercise, find, lessons
from gradclinic.checking.judging import Verdict, judge
from gradclinic.showing import NOTE, PASS, show, show_card, show_picture, without_traceback

_hints_asked: Counter[str] = Counter()


def check(id: str, answer: object) -> None:
    """Show a pass, or raise an `AssertionError` that explains the miss."""
    try:
        verdict = judge(id, answer)
    except UnknownExercise as unknown:
        raise without_traceback(AssertionError(str(unknown))) from None
    failed_demos.note_verdict(id, verdict.passed)
    if not verdict.passed:
        if verdict.picture:
            show_picture(verdict.picture)
        raise _miss(verdict)
    notes = [verdict.explanation] if verdict.explanation else []
    if reason := progress_file.record(id):
        notes.append(f"This pass could not be saved in {progress_file.location()}: {reason}.")
    show_card(PASS, f"Passed: {verdict.headline}", *notes)


def hint(id: str) -> None:
    """Show the next of an exercise's three hints, under those already seen."""
    try:
        hints = find(id).hints
    except UnknownExercise as unknown:
        raise without_traceback(ValueError(str(unknown))) from None
    if not hints:
        show_card(NOTE, f"This edition has no hints for `{id}`.")
        return
    count = _hints_asked[id] = min(_hints_asked[id] + 1, len(hints))
    more = "Run this cell again for the next." if count < len(hints) else "That is the last one."
    seen = [f"{number}. {text}" for number, text in enumerate(hints[:count], 1)]
    show_card(NOTE, f"Hint {count} of {len(hints)}. {more}", *seen)


def progress() -> None:
    """Show what is solved in each lesson, and which exercise comes next."""
    solved = progress_file.solved()
    rows = [_row(lesson, solved) for lesson in lessons() if lesson.exercises]
    ids = [id for lesson in lessons() for id in lesson.exercises]
    total = f"{len(solved.intersection(ids))} of {len(ids)} exercises solved"
    width = max((len(name) for name, *_ in rows), default=0)
    lines = [f"{name:<{width}}  {count:>8}  {status}" for name, _, count, status in rows]
    cell = '<td style="text-align:left;white-space:nowrap">{}</td>'.format
    table = "".join(f"<tr>{''.join(cell(escape(text)) for text in row)}</tr>" for row in rows)
    show("\n".join([total, *lines]), f'<b>{total}</b><table style="margin-left:0">{table}</table>')


def _row(lesson: Lesson, solved: set[str]) -> tuple[str, str, str, str]:
    left = [id for id in lesson.exercises if id not in solved]
    dots = "".join("○" if id in left else "●" for id in lesson.exercises)
    count = f"{len(lesson.exercises) - len(left)} of {len(lesson.exercises)}"
    return lesson.name, dots, count, f"next: {left[0]}" if left else "done"


def _miss(verdict: Verdict) -> AssertionError:
    advice = "Edit the answer cell above and run it, then run this cell again."
    if verdict.exercise.hints:
        advice += f'\nFor a hint, run hint("{verdict.exercise.id}") in a new cell.'
    text = f"Not yet: {verdict.headline}\n\n{verdict.explanation}"
    error = AssertionError(f"{text}\n\n{advice}")
    # The advice is for a live notebook. A grader's feedback takes this instead.
    error.verdict = text  # type: ignore[attr-defined]
    return without_traceback(error)
