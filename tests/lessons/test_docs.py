"""The docs keep up with the lessons."""

import re

import pytest

from lessons.harness import NAMES, ROOT, source

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def text(path):
    return path.read_text(encoding="utf-8")


@pytest.mark.parametrize("name", NAMES)
def test_the_teachers_table_has_each_lessons_exercises_and_points(name):
    [row] = [row for row in text(ROOT / "docs" / "course.md").splitlines() if f"| {name} |" in row]
    tests, written = (source(name).with_role(role) for role in ("test", "written"))
    wanted = [len(tests), sum(cell.points for cell in tests), sum(cell.points for cell in written)]
    written_down = [int(number) for number in row.split("|")[3:6]]
    assert written_down == wanted, "update the exercises, points and written in docs/course.md"


def test_no_page_miscounts_the_exercises():
    total = sum(len(source(name).with_role("test")) for name in NAMES)
    for page in PAGES:
        for count in re.findall(r"(\d+) checked exercises", text(page)):
            assert int(count) == total, f"{page.name} should say {total} checked exercises"


@pytest.mark.parametrize("name", NAMES[1:])
def test_both_maps_lead_to_each_lesson(name):
    assert f"(notebooks/{name}.ipynb)" in text(ROOT / "README.md")
    assert any(f"({name}.ipynb)" in cell.text for cell in source(NAMES[0]).cells)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_the_readme_lists_the_page(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", text(page), flags=re.DOTALL)
    links = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []
    assert page.name == "README.md" or f"(docs/{page.name})" in text(ROOT / "README.md")
