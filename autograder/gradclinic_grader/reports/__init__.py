"""What people read: grades.csv, a feedback page a student, and the teacher's overview."""

from collections.abc import Sequence

from gradclinic_grader.grading.folder import OutputFolder, read_notebook, write_whole
from gradclinic_grader.reports.feedback import feedback_page
from gradclinic_grader.reports.overview import overview_page
from gradclinic_grader.reports.table import grades_table
from gradclinic_grader.results import Result


def write_reports(folder: OutputFolder, results: Sequence[Result], warnings: Sequence[str]) -> None:
    """All of them, every time, since the teacher may have marked any answer since the last."""
    write_whole(folder.grades, grades_table(results))
    for result in results:
        if result.status != "missing":
            notebook = read_notebook(folder.notebook("autograded", result.lesson, result.student))
            page = feedback_page(result, notebook)
            write_whole(folder.feedback(result.student, result.lesson), page)
    lessons = {result.lesson for result in results}
    solved = {name: read_notebook(folder.notebook("source", name)) for name in lessons}
    write_whole(folder.overview, overview_page(results, solved, warnings))
