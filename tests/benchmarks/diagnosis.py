"""How often `diagnose` names a planted fault, how often it flags a healthy run, and its cost.

    python -m tests.benchmarks.diagnosis [tuned | "held out" | cost] [seed]

The thresholds were set on the tuned half, so the held-out half is the one to believe.
"""

import sys
import time
import warnings
from collections import Counter

import torch
from torch import nn

import labkit as lk
from tests.benchmarks.diagnosis_faults import FAULTS, HEALTHY
from tests.benchmarks.diagnosis_setups import HALVES, Setup


def runs(half, seed=0):
    """Each run as (name, planted code or None, function that returns its lab or None)."""
    recipes = [*FAULTS, *((None, recipe, False) for recipe in HEALTHY)]
    for a, (name, architecture) in enumerate(HALVES[half].items()):
        for r, (code, recipe, shows_fresh) in enumerate(recipes):
            fresh = shows_fresh and (a + r + seed) % 3 == 0

            def make(architecture=architecture, recipe=recipe, fresh=fresh, number=100 * a + r):
                torch.manual_seed(10_000 * seed + number)
                setup = recipe(Setup(architecture, steps=0 if fresh else 150))
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # a double softmax warns by itself
                    return setup and setup.train()

            yield f"{name}, {recipe.__name__}{', fresh' * fresh}", code, make


def score(half, seed):
    planted, named, first, healthy = Counter(), Counter(), Counter(), Counter()
    for name, code, make in runs(half, seed):
        if lab := make():
            diagnosis = lab.diagnose()
            codes = diagnosis.codes
            if code is None:
                healthy[bool(codes)] += 1
            else:
                planted[code] += 1
                named[code] += code in codes
                first[code] += codes[:1] == [code]
            if codes[:1] != [code] * bool(code) or diagnosis.skipped:
                print(f"  {name}: {code or 'healthy'} gave {codes}", diagnosis.skipped or "")
    for code, count in planted.items():
        print(f"{code:22} named {named[code]:2} of {count:2}, first {first[code]:2}")
    total = planted.total()
    print(
        f"{half}: of {total} faults, {named.total() / total:.1%} named and "
        f"{first.total() / total:.1%} first; {healthy[True]} of {healthy.total()} healthy runs "
        f"flagged ({healthy[True] / healthy.total():.1%})\n"
    )


def cost():
    """In training steps of the small workload, 64-128-64-10 with batches of 32."""
    torch.manual_seed(0)
    x = torch.randn(4096, 64)
    learnable, noise = x[:, :10].argmax(1), torch.randint(10, (4096,))

    def small(y, **settings):
        layers = nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10)
        data = lk.Data(x, y, validation=settings.pop("validation", 0.2))
        return lk.Lab(
            nn.Sequential(*layers), data, loss="crossentropy", metrics=["accuracy"], **settings
        )

    def seconds(call):
        began = time.process_time()
        call()
        return time.process_time() - began

    small(learnable).diagnose()  # the imports
    for name, lab, steps in (
        ("fresh", small(learnable), 0),
        ("healthy", small(learnable), 1000),
        ("rate too high", small(learnable, updater=lk.Adam(1.0)), 1000),
        ("rate too low", small(learnable, updater=lk.Adam(1e-7), regularization=lk.L2(1e-4)), 1000),
        ("random labels", small(noise, validation=None), 1000),
    ):
        lab.fit(steps=steps, progress=False)
        plain = small(learnable)
        step = seconds(lambda plain=plain: plain.fit(steps=1000, progress=False)) / 1000
        costs = [
            seconds(lambda f=f, lab=lab: f(lab)) / step
            for f in (lk.probes.diagnose, lk.probes.alerts)
        ]
        print(
            f"{name:14} diagnose costs {costs[0]:5.0f} steps, and renewing alerts {costs[1]:4.0f}"
        )


if __name__ == "__main__":
    torch.set_num_threads(1)
    for part in sys.argv[1:2] or [*HALVES, "cost"]:
        cost() if part == "cost" else score(part, int(sys.argv[2]) if sys.argv[2:] else 0)
