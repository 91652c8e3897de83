"""The dashboard, in JupyterLab under Chromium, on the small workload (64-128-64-10, batch 32).

How much training speed each panel leaves, how soon Pause acts, and what a frame costs late in a
run. Watched and unwatched turns alternate. The browser needs a core of its own.
"""

import argparse
import tempfile
import time
from statistics import median

from tests.browser.jupyter import Notebook, Server, open_browser

SETUP = """
import time
import torch
from torch import nn
import labkit as lk
from labkit import panels

def build(**settings):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10)
    )
    data = lk.Data(torch.randn(5120, 64), torch.randint(10, (5120,)), validation=0.2)
    return lk.Lab(model, data, loss="crossentropy", metrics=["accuracy"], **settings)

def clocks(lab):
    return lab.iteration, time.perf_counter(), time.process_time()

def frame_cost(board):
    start = time.process_time()
    for _ in range(50):
        board.lab.fit(steps=1, progress=False)
    stepping, start = time.process_time() - start, time.process_time()
    for _ in range(50):
        board.lab.fit(steps=1, progress=False)
        board.refresh()
    return (time.process_time() - start - stepping) / 50
"""


def speed(notebook, lab, seconds):
    """Steps a second under Play, by the wall clock and by the kernel's processor time."""
    notebook.ask(f"{lab}.play()")
    time.sleep(0.3)
    before = notebook.ask(f"clocks({lab})")
    time.sleep(seconds)
    after = notebook.ask(f"(clocks({lab}), {lab}.pause())[0]")
    steps, wall, processor = (late - early for early, late in zip(before, after))
    return steps / wall, steps / processor


def panel_speeds(notebook, names, seconds, turns):
    code = "unwatched, watched = build({0}), build({0})\nboard = watched.show(); board"
    cell = notebook.add(code.format("clip=lk.Clip(norm=1.0), average=lk.Average(0.99)"))
    cell.scroll_into_view_if_needed()
    # The saved picture is drawn after each pause, which here would fall in the unwatched turn.
    notebook.ask("board._pictures.clear()")
    print("| panel, under the curves | speed kept | by processor time | frames a second |")
    print("| --- | --- | --- | --- |")
    kept = []
    for name in names or [None, *notebook.ask("[panel.name for panel in board._others()]")]:
        notebook.ask(f"board.select({name!r})")
        canvas = cell.locator(".lk-canvas").nth(-1 if name else 0)
        ratios, rates = [], []
        for _ in range(turns):
            plain = speed(notebook, "unwatched", seconds)
            frames = int(canvas.get_attribute("data-frames"))
            ratios.append([a / b for a, b in zip(speed(notebook, "watched", seconds), plain)])
            rates.append((int(canvas.get_attribute("data-frames")) - frames) / (seconds + 0.3))
        wall, processor = (median(column) for column in zip(*ratios))
        kept.append(wall)
        print(
            f"| {name or 'none'} | {wall:.0%} | {processor:.0%} | {median(rates):.1f} |", flush=True
        )
    print(f"\nLeast speed kept: {min(kept):.0%} (target: 85%).")
    notebook.ask("board.close()")


def pause_delay(notebook):
    code = (
        "lab = build(); last = [0]\nlab.every(lambda _: last.__setitem__(0, time.time()), steps=1)"
    )
    cell = notebook.add(f"{code}\nlab")
    play, pause = (cell.get_by_role("button", name=name, exact=True) for name in ("Play", "Pause"))
    pause.evaluate("b => b.addEventListener('click', () => window.clicked = Date.now(), true)")
    delays = []
    for turn in range(20):
        play.click()
        time.sleep(0.5 + 0.013 * turn)
        pause.click()
        notebook.until("not lab.playing")
        delays.append(1000 * notebook.ask("last[0]") - notebook.page.evaluate("clicked"))
    print(
        f"From a click on Pause to the last step: median {median(delays):.0f} ms, "
        f"worst of {len(delays)} {max(delays):.0f} ms (target: 100)."
    )


def frame_costs(notebook, late):
    notebook.add(
        "early, late = build(), build()\n"
        f"early.fit(steps=2000, progress=False); late.fit(steps={late}, progress=False)\n"
        "boards = early.show(), late.show()"
    )
    turns = [notebook.ask("[frame_cost(board) for board in boards]") for _ in range(5)]
    first, last = (1000 * median(column) for column in zip(*turns))
    print(
        f"A frame of the whole dashboard: {first:.1f} ms at step 2,000 and {last:.1f} ms at step "
        f"{late:,}, {last / first:.2f} times as much (target: the same)."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("panels", nargs="*", help="default: every panel")
    parser.add_argument("--seconds", type=float, default=1.5, help="the length of a turn")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--late", type=int, default=200_000, help="the step of the late frame")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Server(folder) as server:
        with (
            open_browser() as browser,
            Notebook(browser, server, [SETUP], size=(1180, 1400)) as notebook,
        ):
            notebook.run(0)
            panel_speeds(notebook, options.panels, options.seconds, options.turns)
            pause_delay(notebook)
            frame_costs(notebook, options.late)


if __name__ == "__main__":
    main()
