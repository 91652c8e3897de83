"""A sweep in JupyterLab: live curves, the stop button, and the picture that stays."""

from tests.browser.jupyter import inked, wait_for

SWEEP = """
import labkit as lk, torch
x = torch.randn(64, 2)
def build(lr, seed):
    return lk.Lab(torch.nn.Linear(2, 1), lk.Data(x, x.sum(1)), loss="mse", updater=lk.SGD(lr))
result = lk.sweep(build, {"lr": [0.001, 0.01], "seed": [0, 1]}, epochs=10**6)
result
"""


def test_curves_draw_live_and_the_stop_button_keeps_the_runs(notebook):
    cell = notebook.add(SWEEP, wait=False)
    cell.get_by_role("progressbar").wait_for()
    wait_for(lambda: inked(cell.locator("canvas").first) > 100, "curves")
    notebook.command("kernelmenu:interrupt")
    cell.get_by_text("Sweep of 4 runs: 4 interrupted.").wait_for()
    assert (cell.locator("canvas").count(), cell.locator("img").count()) == (0, 1)
    assert notebook.ask("result.best.epoch") > 0
