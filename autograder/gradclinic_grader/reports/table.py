"""grades.csv: one row for each student and lesson."""

import csv
import io
from collections.abc import Sequence

from gradclinic_grader.results import Result

COLUMNS = (
    *("student", "lesson", "score", "max_score", "status", "note"),
    *("written_score", "max_written_score", "total", "max_total"),
    *("late", "submitted_at", "name", "email"),
)


def grades_table(results: Sequence[Result]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(COLUMNS)
    writer.writerows([_field(getattr(result, name)) for name in COLUMNS] for result in results)
    return text.getvalue()


def number(value: float) -> str:
    return f"{value:.6f}".rstrip("0").rstrip(".")


def _field(value: str | float | bool | None) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if not isinstance(value, str):
        return number(value)
    # A spreadsheet would run a text that starts like a formula.
    return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value
