"""The canvas renderer, on charts that use every mark."""

import pytest
from playwright.sync_api import expect

from tests.browser.jupyter import inked, wait_for
from tests.charts.gallery import MARKUP, MATH, gallery

SHOW = """
from labkit.charts import *
from labkit.ui.widgets.canvas import Canvas
from tests.charts.gallery import gallery
events = []
canvas = Canvas({charts}, on_click=events.append, on_drag=events.append)
canvas
"""
SQUARE = "axes=False, x_range=(0, 10), y_range=(0, 10)"


def show(notebook, charts):
    cell = notebook.add(SHOW.format(charts=charts))
    cell.locator(".lk-canvas[data-frames]").scroll_into_view_if_needed()
    return cell


def at(plot, x, y):
    """The position of a point of a SQUARE chart."""
    box = plot.bounding_box()
    return {"x": 2 + (box["width"] - 4) * x / 10, "y": 4 + (box["height"] - 6) * (1 - y / 10)}


def test_every_chart_is_drawn_in_both_themes_and_text_stays_text(notebook):
    cell = show(notebook, "gallery()")
    expect(cell.locator(".lk-chart-title")).to_have_text([chart.title for chart in gallery()])
    colored = cell.locator(".lk-chart:not(.lk-empty, :has-text('Batch')) canvas")
    for theme in ("dark", "light"):
        notebook.theme(theme)
        expect(cell.locator(".lk-canvas")).to_have_attribute("data-theme", theme)
        assert min(inked(plot) for plot in colored.all()) > 30
    expect(cell.locator(".lk-note").nth(1)).to_have_text(MARKUP)
    expect(cell.locator(".lk-legend").nth(1)).to_contain_text(MATH)
    expect(cell.locator(".lk-canvas img")).to_have_count(0)
    for plot in colored.all():  # reading out must not fail on any mark
        plot.hover(position={"x": 150, "y": 60})


def test_the_keyboard_reads_out_four_points_of_which_two_are_not_finite(notebook):
    cell = show(notebook, "Chart('Loss', Line([1, float('nan'), float('inf'), 0.5]), x='step')")
    plot, seen = cell.locator("canvas"), set()
    for key in ["Shift+ArrowLeft"] * 22 + ["Shift+ArrowRight"] * 44:
        plot.press(key)
        seen.add(cell.locator(".lk-tip").text_content())
    assert seen == {"step 01", "step 1NaN", "step 2∞", "step 30.5"}


def test_the_log_switch_changes_the_axis_and_outlasts_a_frame(notebook):
    cell = show(notebook, "Chart('Loss', Line([1e-4, 1e4]))")
    switch = cell.get_by_role("button", name="Log scale for Loss")
    switch.press("Enter")
    notebook.ask("canvas.draw(Chart('Loss', Line([1e-6, 1e6]), note='second'))")
    expect(cell.locator(".lk-note")).to_have_text("second")
    expect(switch).to_have_attribute("aria-pressed", "true")
    cell.locator("canvas").click()
    assert 0.01 < notebook.until("events and events[0].y") < 1  # a linear axis would give 400,000


def test_clicks_and_drags_arrive_in_data_coordinates(notebook):
    links = "Links(1, [2, 8], 9, [2, 8], values=[0.25, -3], names=['low', 'high'])"
    cell = show(notebook, f"Chart('Links', {links}, {SQUARE})")
    plot = cell.locator("canvas")
    plot.click(position=at(plot, 3, 8))
    expect(cell.locator(".lk-tip")).to_have_text("high-3")
    click = notebook.until("events and vars(events.pop())")
    assert (click["kind"], click["mark"], click["index"], click["name"]) == ("click", 0, 1, "high")
    assert (click["x"], click["y"]) == pytest.approx((3, 8), abs=0.1)

    plot.drag_to(plot, source_position=at(plot, 2, 5), target_position=at(plot, 7, 4))
    notebook.until("events and events[-1].kind == 'release'")
    assert notebook.ask("[events[-1].x, events[-1].y]") == pytest.approx([7, 4], abs=0.1)
    assert notebook.ask("events[0].kind") == "drag"


def test_a_canvas_knows_when_it_is_out_of_sight(notebook):
    cell = show(notebook, "Line([1, 2])")
    wait_for(lambda: notebook.ask("canvas.seen and canvas.visible"), "the canvas to be seen")
    notebook.add("print('\\n' * 200)").locator("pre").last.evaluate("e => e.scrollIntoView(false)")
    notebook.until("not canvas.visible")
    cell.scroll_into_view_if_needed()
    notebook.until("canvas.visible")
