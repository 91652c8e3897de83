"""The tour, as a newcomer goes through it."""

import nbformat
from playwright.sync_api import expect

from tests.browser.jupyter import ROOT, inked, wait_for


def test_play_pause_step_slide_save_and_reopen(open_notebook):
    tour = open_notebook(ROOT / "notebooks" / "tour.ipynb")
    tour.command("notebook:clear-all-cell-outputs")
    tour.run(tour.find("lk.Lab("))
    index = tour.find("# the dashboard")
    board = tour.run(index).locator(".lk-board")
    curve = board.locator("canvas").first
    curve.scroll_into_view_if_needed()
    wait_for(lambda: inked(curve), "the first frame")
    start, first_frame = tour.ask("lab.iteration"), curve.evaluate("canvas => canvas.toDataURL()")

    def press(name):
        board.get_by_role("button", name=name, exact=True).click()

    press("Play")
    tour.until(f"lab.playing and lab.iteration > {start + 100}")
    wait_for(lambda: curve.evaluate("canvas => canvas.toDataURL()") != first_frame, "a new frame")

    expect(tour.add("print('meanwhile', lab.playing)")).to_contain_text("meanwhile True")
    tour.until(f"lab.iteration > {tour.ask('lab.iteration')}")

    press("Pause")
    tour.until("not lab.playing")
    paused = tour.ask("lab.iteration")
    expect(board.locator(".lk-where")).to_have_text(f"step {paused:,}")

    press("Next stage")
    expect(board.locator(".lk-current")).to_have_text("feed")
    assert tour.ask("lab.iteration, lab.current.stage") == (paused, "feed")

    press("Step")
    expect(board.locator(".lk-current")).to_have_count(0)
    assert tour.ask("lab.iteration, lab.current") == (paused + 1, None)

    press("Play")
    slider = board.locator(".widget-slider :is(.noUi-target, .ui-slider)")
    slider.click(position={"x": slider.bounding_box()["width"] * 0.5, "y": 2})
    rate = tour.until("lab.lr != 1e-3 and lab.lr")
    assert 0.005 < rate < 0.02
    tour.until(f"lab.playing and abs(float(lab.history.values('lr')[-1]) - {rate}) < 1e-9")
    press("Pause")
    tour.until("not lab.playing")
    assert tour.ask("len(lab.history.edits)") == 1

    # The picture is drawn again once the lab rests, and is out of sight while the board lives.
    picture = tour.cell(index).locator("img")
    old = picture.get_attribute("src")
    press("Step")
    expect(picture).not_to_have_attribute("src", old)
    expect(picture).to_be_hidden()
    saved = tour.save()
    assert "widgets" not in saved.metadata
    assert len(nbformat.writes(saved)) < 1_000_000
    assert tour.errors == []

    tour.reopen()
    assert tour.ask("'lab' in globals()") is False
    picture = tour.cell(index).locator("img")
    expect(picture).to_be_visible()
    expect(tour.cell(index).get_by_text("model not found")).to_be_attached()
    expect(tour.cell(index).get_by_text("model not found")).to_be_hidden()
    assert picture.evaluate("image => image.naturalWidth") > 500
