"""A new learner's first five minutes, in a real browser, with only the keyboard and the mouse."""

import re
import subprocess
import sys

import pytest

from browser import open_page
from lab_server import serving

pytestmark = pytest.mark.slow
expect = pytest.importorskip("playwright.sync_api").expect


class Notebook:
    """JupyterLab renders only the cells near the window, so move as a reader does: cell by cell."""

    def __init__(self, page):
        self.page = page
        self.cell = page.locator(".jp-Notebook .jp-Cell.jp-mod-active")

    def wait_for_the_kernel(self):
        # The toolbar's circle is idle before there is a kernel too, when a run would be dropped.
        expect(self.page.locator("#jp-main-statusbar")).to_contain_text("(ipykernel) | Idle")
        expect(self.page.locator(".jp-Notebook-ExecutionIndicator")).to_have_attribute(
            "data-status", "idle"
        )

    def move(self, key):
        index = int(self.cell.get_attribute("data-windowed-list-index"))
        self.page.keyboard.press(key)
        index += -1 if key == "ArrowUp" else 1
        expect(self.cell).to_have_attribute("data-windowed-list-index", str(index))
        expect(self.cell).to_be_focused()

    def source(self):
        if "jp-CodeCell" not in self.cell.get_attribute("class"):
            return ""
        return self.cell.locator(".cm-content").inner_text()

    def go_to(self, code, key="ArrowDown"):
        while code not in self.source():
            self.move(key)

    def run(self):
        """Run the active cell to its end, and return its output."""
        prompt = self.cell.locator(".jp-InputPrompt")
        before = prompt.inner_text()
        self.page.keyboard.press("ControlOrMeta+Enter")
        expect(prompt).to_have_text(re.compile(rf"^(?!{re.escape(before)})\[\d+\]"))
        self.wait_for_the_kernel()
        expect(self.cell).to_be_focused()
        return self.cell.locator(".jp-OutputArea")

    def run_down_to(self, code):
        """Run each code cell from the active one to the one that holds `code`."""
        while code not in (source := self.source()):
            if source:
                self.run()
            self.move("ArrowDown")
        return self.run()


@pytest.fixture
def page(tmp_path):
    lab = [sys.executable, "-m", "gradclinic", "lab"]
    with open_page() as page, serving(lab, tmp_path, tmp_path / "home") as server:
        page.goto(f"{server.url}?token={server.token}")
        try:
            yield page
        finally:
            page.screenshot(path=tmp_path / "last.png")  # what a failure looked like


def test_a_learner_repairs_the_first_exercise_and_keeps_the_progress(page):
    notebook = Notebook(page)
    expect(page.get_by_role("heading", name="00 · Start here")).to_be_visible()
    notebook.wait_for_the_kernel()
    page.get_by_role("paragraph").filter(has_text="This page takes five minutes").click()

    picture = notebook.run_down_to('draw({"y": y}').locator("img")
    expect(picture).to_be_visible()
    drawn = picture.evaluate("async image => (await image.decode(), decodeURIComponent(image.src))")
    assert "MulBackward0" in drawn and "None leads from b." in drawn

    notebook.move("ArrowDown")
    miss = notebook.run_down_to('check("start-cut"')
    expect(miss).to_contain_text("Not yet: `b` gets no gradient")
    expect(miss).not_to_contain_text("Traceback")

    notebook.go_to('hint("start-cut")')
    expect(notebook.run()).to_contain_text("Hint 1 of 3")
    notebook.go_to("progress()")
    expect(notebook.run()).to_contain_text(re.compile(r"^0 of \d+ exercises solved"))

    notebook.go_to("def line(", "ArrowUp")
    page.keyboard.press("Enter")
    expect(notebook.cell.locator(".cm-content")).to_be_focused()
    page.keyboard.press("ControlOrMeta+End")
    for _ in "w * x + b.item()":
        page.keyboard.press("Backspace")
    page.keyboard.type("b + x * w")
    notebook.run()
    notebook.go_to('check("start-cut"')
    expect(notebook.run()).to_contain_text("Passed: Reconnect the offset")

    page.get_by_role("button", name="Restart the kernel", exact=True).click()
    with page.expect_response(re.compile(r"/api/kernels/.*/restart")):
        page.get_by_role("button", name="Confirm Kernel Restart").click()
    notebook.wait_for_the_kernel()
    notebook.cell.locator(".jp-InputPrompt").click()
    # The new kernel knows nothing of the old one.
    expect(notebook.run()).to_contain_text("NameError")
    notebook.go_to("DEVICE = device()", "ArrowUp")
    notebook.run()
    notebook.go_to("progress()")
    expect(notebook.run()).to_contain_text(re.compile(r"^1 of \d+ exercises solved"))

    assert page.get_by_text("Jupyter news").count() == 0
    said = subprocess.check_output([sys.executable, "-m", "gradclinic", "progress"], text=True)
    assert said.startswith("1 of ")
