import pytest

from gradclinic_grader.course import load_course
from gradclinic_grader.kernels.limits import Limits
from grading.tiny import solved

COURSE = load_course()


@pytest.mark.slow
@pytest.mark.parametrize("lesson", COURSE.lessons.values(), ids=COURSE.lessons)
def test_a_solved_lesson_earns_everything_in_isolation_and_an_untouched_one_nothing(room, lesson):
    results = room.grade(COURSE, Limits.seconds, able=solved(lesson), idle=lesson.learner)
    able, idle = results["able"], results["idle"]
    assert (able.mistakes, able.status, able.note) == ({}, "graded", "")
    assert able.score == able.max_score > 0
    assert (idle.score, idle.status, idle.note) == (0, "graded", "no exercise was attempted")
