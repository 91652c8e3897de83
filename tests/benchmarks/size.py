"""Memory, time, rewinding, checkpoints and diagnosis on distilbert and distilgpt2.

Needs `pip install ".[pretrained]"`. Each measure runs in a process of its own, so that its peak is
its own. Name some to run only those: `python -m tests.benchmarks.size memory:distilgpt2 lora`.
"""

import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

import torch
from torch import nn

import labkit as lk
from tests.benchmarks import dashboard as watching
from tests.browser.jupyter import Notebook, Server, open_browser

ROWS, TOKENS, LR = 4, 64, 5e-5
MODELS = ("distilbert", "distilgpt2")


class Logits(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, ids):
        return self.inner(ids).logits


def pretrained(name, kind="whole"):
    """The model in train mode, and 64 batches of random tokens with their targets."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    if name == "distilbert":
        make = transformers.AutoModelForSequenceClassification
        inner = make.from_pretrained("distilbert/distilbert-base-uncased")
    else:
        inner = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        inner.config.use_cache = False
    if kind == "frozen":
        inner.base_model.requires_grad_(False)
    if kind == "lora":
        import peft

        options = peft.LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True)
        inner = peft.get_peft_model(inner, options)
    ids = torch.randint(1000, 30000, (64 * ROWS, TOKENS + 1))
    return Logits(inner).train(), ids[:, :-1], ids[:, 1:] if name == "distilgpt2" else ids[:, 0] % 2


def lab_of(name, kind="whole"):
    model, x, y = pretrained(name, kind)
    data = lk.Data(x, y, batch_size=ROWS)
    return lk.Lab(model, data, loss="crossentropy", updater=lk.Adam(LR))


def hand_loop(name, kind="whole"):
    model, x, y = pretrained(name, kind)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], LR)

    def train(steps):
        for rows in torch.randperm(len(x)).split(ROWS)[:steps]:
            loss = nn.functional.cross_entropy(model(x[rows]).flatten(0, -2), y[rows].flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    return train


def peak():
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10)


def seconds(function, *arguments, **options):
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


def hand_memory(name):
    hand_loop(name)(3)
    return {"hand MiB": peak()}


def memory(name):
    hand, lab = run("hand_memory", name)["hand MiB"], lab_of(name)
    lab.fit(steps=26, progress=False)  # past a snapshot
    fit = peak()
    with tempfile.TemporaryDirectory() as folder:
        lab.save(Path(folder, "run"))
        lab.load(Path(folder, "run"))
    files = peak()
    repr(lab.step())
    return {"hand MiB": hand, "fit": fit / hand, "save, load": files / hand, "step": peak() / hand}


def speed(name, kind="whole"):
    """A step of the hand loop goes before each of labkit's, so that both meet the same noise."""
    lab, train, hand = lab_of(name, kind), hand_loop(name, kind), []
    lab.fit(steps=1, progress=False), train(1)

    def in_turn(own=lab._run.step, **options):
        hand.append(seconds(train, 1))
        return own(**options)

    lab._run.step = in_turn
    both = seconds(lab.fit, steps=24, progress=False)  # with one snapshot
    return {"hand s a step": statistics.mean(hand), "labkit / hand": both / sum(hand) - 1}


def rewind(name):
    """The worst cases lie just before a snapshot. A step's time is taken from those replayed."""
    lab, wanted, steps, costs = lab_of(name), {}, [], []

    def checksums():
        return [zlib.crc32(weight.detach().numpy()) for weight in lab.model.parameters()]

    for stop in (47, 287, 300):
        lab.fit(steps=stop - lab.iteration, progress=False)
        wanted[stop] = checksums()
    landmarks, replay = lab.history.landmarks, lab._run.replay
    replay.step = lambda own=replay.step: steps.append(seconds(own))
    for stop in (47, 287):
        steps.clear()
        costs.append(seconds(lab.rewind, stop) / statistics.median(steps))
        assert checksums() == wanted[stop]
    gap = max(b - a for a, b in zip(landmarks, [*landmarks[1:], 300]))
    return {"largest gap": gap, "worst rewind, in steps": max(costs)}


def lora():
    lab, other = lab_of("distilgpt2", "lora"), lab_of("distilgpt2", "lora")
    lab.fit(steps=5, progress=False)
    with tempfile.TemporaryDirectory() as folder:
        lab.save(path := Path(folder, "run"), frozen=False)
        size = path.stat().st_size
        other.load(path)
    for each in (lab, other):
        each.fit(steps=2, progress=False)
    assert all(map(torch.equal, lab.model.parameters(), other.model.parameters()))
    return {"MB": size / 1e6}


def diagnose(name):
    lab = lab_of(name)
    lab.fit(steps=5, progress=False)
    return {"seconds": seconds(lab.diagnose, seconds=20)}


def dashboard(name, kind="whole"):
    """Play in JupyterLab, with the dashboard on this lab and on one at rest, in turns."""
    setup = f"""{watching.SETUP}{watching.reserve_a_core()}
from tests.benchmarks.size import lab_of
lab, idle = lab_of({name!r}, {kind!r}), build()
lab.fit(steps=2, progress=False)"""
    cells = [setup, "board = lab.show(); board"]
    with tempfile.TemporaryDirectory() as folder, Server(folder) as server:
        with open_browser() as browser, Notebook(browser, server, cells) as notebook:
            notebook.run(0), notebook.run(1)
            notebook.command("notebook:hide-all-cell-code")
            notebook.ask("board._pictures.clear()")
            turns = [
                watching.speed(notebook, shown, 30) for shown in ("idle", "lab", "lab", "idle")
            ]
    kept = [(b + c) / (a + d) for a, b, c, d in zip(*turns)]
    return dict(zip(("speed kept", "training time kept"), kept))


def run(*words):
    command = [sys.executable, "-m", "tests.benchmarks.size", "--one", *words]
    return json.loads(subprocess.check_output(command, text=True).splitlines()[-1])


ALL = [f"{measure}:{name}" for measure in ("memory", "speed", "diagnose") for name in MODELS]
ALL += ["speed:distilgpt2:lora", "lora", "dashboard:distilgpt2", "dashboard:distilbert:frozen"]
ALL += [f"rewind:{name}" for name in MODELS]

if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        print(json.dumps(globals()[sys.argv[2]](*sys.argv[3:])))
    else:
        for entry in sys.argv[1:] or ALL:
            values = (f"{name} {value:.4g}" for name, value in run(*entry.split(":")).items())
            print(f"{entry:30}", ", ".join(values), flush=True)
