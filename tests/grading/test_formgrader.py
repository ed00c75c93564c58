import csv
import os
import secrets
import shutil
import subprocess
import sys
import time

import pytest
from jupyter_server.serverapp import list_running_servers

from gradclinic_grader.commands import main
from grading.tiny import NAME, work

pytestmark = pytest.mark.slow
playwright = pytest.importorskip("playwright.sync_api")
BROWSER = shutil.which("chromium") or shutil.which("chromium-browser")


@pytest.fixture
def page():
    if BROWSER is None:
        pytest.skip("needs chromium on PATH")
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=BROWSER).new_page()
        page.set_default_timeout(90_000)
        # Formgrader's pages would fetch MathJax from the web.
        page.route(lambda url: not url.startswith("http://127.0.0.1:"), lambda route: route.abort())
        yield page


@pytest.fixture
def start_lab(tmp_path):
    started = []

    def start(folder):
        home = {f"JUPYTER_{name}_DIR": str(tmp_path / name) for name in ("RUNTIME", "CONFIG")}
        options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"]
        lab = subprocess.Popen(
            [sys.executable, "-m", "jupyterlab", *options],
            cwd=folder,
            env=os.environ | home | {"JUPYTER_TOKEN": secrets.token_hex()},
        )
        started.append(lab)
        while not (servers := list(list_running_servers(str(tmp_path / "RUNTIME")))):
            assert lab.poll() is None
            time.sleep(0.2)
        return servers[0]

    yield start
    for lab in started:
        lab.kill()
        lab.wait()


def test_a_mark_made_in_formgrader_survives_grading_and_reaches_the_export(room, start_lab, page):
    written = "Since <img src=x onerror='window.ran = 1'> a < b."
    room.grade(ann=work(written=written, triple="def triple(x):\n    return x"))
    server = start_lab(room.folder.course)

    page.goto(f"{server['url']}lab?token={server['token']}")
    page.get_by_role("menuitem", name="Nbgrader").click()
    page.get_by_role("menuitem", name="Formgrader").click()
    page.frame_locator("iframe").get_by_text(NAME).first.wait_for()
    page.goto(f"{server['url']}formgrader/gradebook/{NAME}/{NAME}")
    page.get_by_role("link", name="Submission #1").click()
    page.wait_for_function("document.querySelector('#tiny-negate')?.placeholder === '4'")
    page.wait_for_load_state("networkidle")
    assert "Not yet: the factor is wrong" in page.inner_text("body")
    assert "onerror" in page.inner_text("body")
    assert page.evaluate("window.ran") is None
    for field, text in (("#tiny-why", "2.5"), ("#tiny-why-comment", "Say why.")):
        with page.expect_response(lambda response: response.request.method == "PUT") as saved:
            page.fill(field, text)
            page.locator(field).blur()
        assert saved.value.ok

    result = room.grade(ann=work(written=written))["ann"]
    assert (result.score, result.written_score, result.status) == (7, 2.5, "graded")
    assert "Say why." in room.feedback("ann")
    export = room.root / "export.csv"
    assert main(["export", str(room.out), "--to", "csv", "--out", str(export)]) == 0
    with export.open(encoding="utf-8-sig", newline="") as file:
        [row] = csv.DictReader(file)
    assert "9.5" in row.values()
