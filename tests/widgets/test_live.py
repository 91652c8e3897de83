"""What a real kernel sends, with no browser attached."""

import nbformat
import pytest
from nbclient import NotebookClient

from labkit.ui.widgets.notebook import WIDGET_VIEW
from tests.browser.jupyter import ROOT

CELLS = {
    "setup": "import time\nfrom tests.helpers import plain_lab\nlab = plain_lab()",
    "loop": "for turn in range(3):\n    lab.fit(steps=2)\n    print(turn)",
    "two labs": "lab.fit(steps=2); plain_lab().fit(steps=2)",
    "slow": "lab.every(lambda lab: time.sleep(0.1), steps=1); lab.fit(steps=8)",
    "count": "from tests.helpers import open_widgets\n"
    "print(len(open_widgets()), lab._session.subscribers)",
    "quiet": "lab.fit(steps=1, progress=False)",
    "failing": "lab.fit(steps=2, until=lambda step: 1 / 0)",
    "dashboard": "lab",
}


@pytest.fixture(scope="module")
def outputs():
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS.values())))
    client = NotebookClient(notebook, allow_errors=True, store_widget_state=False, timeout=300)
    client.execute(cwd=str(ROOT))
    return {name: cell.outputs for name, cell in zip(CELLS, notebook.cells)}


def kinds(outputs):
    return [sorted(output.get("data", [output.output_type])) for output in outputs]


PICTURE = ["image/png", "text/plain"]


def test_a_loop_of_fits_leaves_one_picture_and_its_prints(outputs):
    picture, *printed = outputs["loop"]
    assert kinds([picture]) == [PICTURE]
    assert "".join(output.text for output in printed) == "0\n1\n2\n"


def test_each_lab_gets_a_picture_and_a_quiet_fit_none(outputs):
    assert kinds(outputs["two labs"]) == [PICTURE, PICTURE]
    assert outputs["quiet"] == []


def test_live_curves_give_way_to_a_picture_and_are_closed(outputs):
    assert kinds(outputs["slow"]) == [PICTURE]
    assert outputs["count"][0].text == "0 []\n"


def test_a_fit_that_fails_still_leaves_its_picture(outputs):
    assert kinds(outputs["failing"]) == [PICTURE, ["error"]]


def test_the_dashboard_s_picture_is_an_output_of_its_own(outputs):
    assert kinds(outputs["dashboard"]) == [[WIDGET_VIEW], PICTURE, ["text/html", "text/plain"]]
