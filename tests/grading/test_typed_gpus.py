"""A student with a GPU types it into their code, and the grader has only a CPU."""

import pytest

from gradclinic_grader.kernels.without_gpu import for_the_cpu
from grading.tiny import FULL, SOURCE, course_of, solved, triple_that, work


def test_a_right_answer_with_a_gpu_typed_in_earns_its_points_with_a_note(room):
    results = room.grade(
        method=work(triple=triple_that("x = x.cuda(non_blocking=bool(1))")),
        text=work(triple=triple_that("torch.cuda.synchronize()", "x = x.to(f'cuda:{0}')")),
        mac=work(triple=triple_that("x = x.to('mps')")),
        helper=work("ONE = torch.cuda.FloatTensor([1])", triple=triple_that("x = x * ONE")),
        default=work("torch.set_default_device('cuda')"),
    )
    assert {(result.score, result.status) for result in results.values()} == {(FULL, "graded")}
    assert all("was run on the CPU" in result.note for result in results.values())
    assert "cuda(non_blocking" in str(room.autograded("method"))


def test_a_wrong_answer_with_a_gpu_typed_in_is_told_its_real_mistake(room):
    result = room.grade(ann=work(triple="def triple(x):\n    return x.cuda()"))["ann"]
    assert (result.score, result.note) == (FULL - 2, "")
    assert "the factor is wrong" in room.feedback("ann")


@pytest.mark.parametrize(
    "change",
    [("import check", "import check, virtual_gpus"), ("    return x\n", "    return x.cuda()\n")],
)
def test_a_lesson_about_devices_forgives_no_typed_gpu(room, change):
    course = course_of(SOURCE.replace(*change, 1))
    notebook = solved(*course.lessons.values())
    for cell in notebook.cells:
        cell.source = cell.source.replace("3 * x", "3 * x.cuda()")
    assert room.grade(course, ann=notebook)["ann"].score == FULL - 2


def test_a_question_about_the_device_is_not_rewritten():
    code = "x.device.type == 'cuda' or 'cuda' in str(x.device) or torch.cuda.is_available()"
    assert for_the_cpu(code) == code
