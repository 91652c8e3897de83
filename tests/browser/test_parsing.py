"""The parser's panels and its slider, drawn in the browser."""

import pytest
from playwright.sync_api import expect

from tests.browser.jupyter import inked, wait_for

LAB = """
torch.manual_seed(0)
treebank = lk.datasets.treebank()
lab = lk.parsing.global_lab(lk.parsing.Parser(treebank.train, hidden=16), treebank, width=4)
lab.fit(steps=5, progress=False)
"""


@pytest.fixture(scope="module", autouse=True)
def _lab(shared_notebook):
    shared_notebook.add(LAB)


@pytest.mark.parametrize("name", ["lattice", "transitions", "trees", "survival"])
def test_a_panel_draws(notebook, name):
    board = notebook.add(f"lab.show([lk.parsing.{name}], ['play'])").locator(".lk-board")
    board.scroll_into_view_if_needed()
    wait_for(lambda: inked(board.locator("canvas").first) > 100, name)
    expect(board.locator(".lk-error:visible")).to_have_count(0)


def test_the_slider_walks_through_a_parse(notebook):
    cell = notebook.add("lk.parsing.transition_slider(lab)")
    expect(cell).to_contain_text("Transition 0 of 20")
    cell.locator(".widget-readout").fill("7")
    notebook.page.keyboard.press("Enter")
    expect(cell).to_contain_text("Transition 7 of 20")
    wait_for(lambda: inked(cell.locator("canvas").first) > 100, "the stack and its arcs")
