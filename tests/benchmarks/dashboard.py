"""The dashboard, in JupyterLab under Chromium, on the small workload (64-128-64-10, batch 32).

How much training speed each panel leaves, how soon Pause acts, and what a frame costs late in a
run. Watched and unwatched turns alternate. On Linux the kernel gets a core to itself.

On a shared machine the speed of one turn is noisy. So each panel also gets a steadier figure: the
share of the time that is spent in the training loop, against that share when nobody watches.
"""

import argparse
import os
import tempfile
import time
from statistics import mean, median, quantiles

from tests.browser.jupyter import Notebook, Server, open_browser

LEAD = 0.3  # seconds of a turn that are not timed
SETUP = """
import time
import torch
from torch import nn
import labkit as lk
from labkit.session import Session

def build(**settings):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10)
    )
    data = lk.Data(torch.randn(5120, 64), torch.randint(10, (5120,)), validation=0.2)
    return lk.Lab(model, data, loss="crossentropy", metrics=["accuracy"], **settings)

in_loop = 0.0
def timed_loop(*arguments, loop=Session._burst, **options):
    global in_loop
    start = time.perf_counter()
    loop(*arguments, **options)
    in_loop += time.perf_counter() - start
Session._burst = timed_loop

def clocks(lab):
    return lab.iteration, time.perf_counter(), in_loop

def frame_cost(board):
    board.lab.fit(steps=1, progress=False)
    start = time.perf_counter()
    board.refresh()
    return time.perf_counter() - start
"""


def reserve_a_core():
    """Keep the server and the browser off one core, and return code that moves the kernel to it."""
    if not hasattr(os, "sched_setaffinity") or len(cores := sorted(os.sched_getaffinity(0))) < 2:
        return ""
    os.sched_setaffinity(0, cores[1:])
    threads = "map(int, os.listdir('/proc/self/task'))"
    return f"import os\nfor thread in {threads}: os.sched_setaffinity(thread, {cores[:1]})"


def speed(notebook, shown, seconds):
    """Steps a second of `lab` under Play, and the share of the time that went to them."""
    notebook.ask(f"board.attach({shown}), lab.play()")
    time.sleep(LEAD)
    before = notebook.ask("clocks(lab)")
    time.sleep(seconds)
    after = notebook.ask("(clocks(lab), lab.pause())[0]")
    steps, wall, training = (late - early for early, late in zip(before, after))
    return steps / wall, training / wall


def panel_speeds(notebook, names, seconds, turns):
    """One lab takes all the turns. While it is unwatched, the board shows another, at rest."""
    code = "lab, idle = build({0}), build({0})\nboard = lab.show(); board"
    cell = notebook.add(code.format("clip=lk.Clip(norm=1.0), average=lk.Average(0.99)"))
    notebook.command("notebook:hide-all-cell-code")  # a panel out of sight is not drawn
    # The saved picture is drawn after each pause, which here would fall in the unwatched turn.
    notebook.ask("board._pictures.clear()")
    print("| panel, under the curves | speed kept | training time kept | frames a second |")
    print("| --- | --- | --- | --- |")
    kept = []
    for name in names or [None, *notebook.ask("[panel.name for panel in board._others()]")]:
        notebook.ask(f"board.select({name!r})")
        canvas = cell.locator(".lk-canvas").nth(-1 if name else 0)
        ratios, rates = [], []
        for _ in range(turns):
            plain = speed(notebook, "idle", seconds)
            frames = int(canvas.get_attribute("data-frames"))
            ratios.append([a / b for a, b in zip(speed(notebook, "lab", seconds), plain)])
            rates.append((int(canvas.get_attribute("data-frames")) - frames) / (seconds + LEAD))
            assert notebook.ask("all(view.visible for view in board._canvases() if view.panel)")
        wall, share = (mean(column) for column in zip(*ratios))
        kept += [ratio for ratio, _ in ratios]
        print(f"| {name or 'none'} | {wall:.0%} | {share:.0%} | {mean(rates):.1f} |", flush=True)
    low, middle, high = quantiles(kept, n=4)
    print(
        f"\nSpeed kept over all {len(kept)} turns: median {middle:.0%}, "
        f"quartiles {low:.0%} and {high:.0%} (target: 85%)."
    )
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
        # Findings are not part of a frame: they have a slower pace of their own.
        "boards = [lab.show(controls='!findings') for lab in (early, late)]"
    )
    turns = notebook.ask("[[frame_cost(board) for board in boards] for _ in range(200)]")
    first, last = (1000 * median(column) for column in zip(*turns))
    print(
        f"Curves and controls, a frame: {first:.1f} ms at step 2,000 and {last:.1f} ms at step "
        f"{late:,}, {last / first:.2f} times as much (target: the same)."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("panels", nargs="*", help="default: every panel")
    parser.add_argument("--seconds", type=float, default=1.5, help="the length of a turn")
    parser.add_argument("--turns", type=int, default=6)
    parser.add_argument("--late", type=int, default=200_000, help="the step of the late frame")
    options = parser.parse_args()
    setup = SETUP + reserve_a_core()
    with tempfile.TemporaryDirectory() as folder, Server(folder) as server:
        with (
            open_browser() as browser,
            Notebook(browser, server, [setup], size=(1180, 1400)) as notebook,
        ):
            notebook.run(0)
            panel_speeds(notebook, options.panels, options.seconds, options.turns)
            pause_delay(notebook)
            frame_costs(notebook, options.late)


if __name__ == "__main__":
    main()
