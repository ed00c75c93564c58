import pytest

from gradclinic_grader.course import load_course
from gradclinic_grader.kernels.limits import Limits
from grading.tiny import Classroom, isolated_by, solved

COURSE = load_course()


@pytest.mark.slow
@pytest.mark.parametrize("mechanism", ["namespaces", "landlock"])
@pytest.mark.parametrize("lesson", COURSE.lessons.values(), ids=COURSE.lessons)
def test_a_solved_lesson_earns_everything_in_isolation_and_an_untouched_one_nothing(
    tmp_path, workers, lesson, mechanism
):
    room = Classroom(tmp_path, isolated_by(mechanism, workers))
    results = room.grade(COURSE, Limits.seconds, able=solved(lesson), idle=lesson.learner)
    able, idle = results["able"], results["idle"]
    assert (able.mistakes, able.status, able.note) == ({}, "graded", "")
    assert able.score == able.max_score > 0
    assert (idle.score, idle.status, idle.note) == (0, "graded", "no exercise was attempted")
