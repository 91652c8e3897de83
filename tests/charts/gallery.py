"""Charts that use every mark and option, for the tests of both renderers."""

import numpy as np

from labkit.charts import (
    Band,
    Bars,
    Chart,
    Image,
    Line,
    Links,
    Points,
    Rule,
    Text,
    Zone,
    contours,
    histogram,
    image_grid,
)

MARKUP = "<img src=x onerror=console.error(1)>"
MATH = r"$\bad$"


def gallery():
    random = np.random.default_rng(0)
    steps = np.arange(300)
    loss = 2 * np.exp(-steps / 60) + 0.05 + 0.05 * random.random(300)
    x, y = np.meshgrid(np.linspace(-2, 2, 40), np.linspace(-2, 2, 40))
    bowl = Image(
        np.log1p(x**2 + 4 * (y - 0.5) ** 2), x=(-2, 2), y=(-2, 2), scale="density", smooth=True
    )
    dots = random.normal(size=(2, 60)).clip(-1.9, 1.9)
    layers = [f"encoder.layers.{index}.weight" for index in range(5)]
    return [
        Chart(
            "Loss",
            Band(steps, loss * 0.8, loss * 1.2),
            Line(loss, label="training"),
            Line(steps[::30], loss[::30] + 0.1, label="validation", dots=True),
            Rule(x=100, label="lr = 0.1"),
            Rule(x=110, label="batch_size = 8"),
            Rule(y=2.3, label="chance"),
            x="step",
            log_y=True,
            timeline=True,
        ),
        Chart(
            "Broken",
            Line([1, np.nan, np.inf, 0.5], label=MATH),
            Zone(y=(0.6, 0.8), label="healthy"),
            note=MARKUP,
        ),
        Chart(
            "Sizes",
            Bars(layers, [1, 0.1, 0.01, 0.3, np.nan], label="_gradient"),
            Bars(layers, [0.01, 0.02, 0.003, 0.1, 0], label="update"),
            log_y=True,
        ),
        Chart(
            "Confusion",
            Image(
                np.eye(10) * 30 + random.integers(0, 3, (10, 10)), scale="density", annotate=True
            ),
            x="predicted",
            y="true",
            x_ticks=range(10),
            y_ticks=range(10),
            equal=True,
        ),
        Chart(
            "Surface",
            bowl,
            contours(bowl),
            Points(*dots, color=(dots[0] > 0).astype(int)),
            equal=True,
        ),
        Chart("Weights", histogram(random.normal(size=2000)), x="value", y="count"),
        image_grid("Batch", random.random((16, 1, 8, 8)), labels=range(16)),
        Chart(
            "Tree",
            Text(range(4), -0.25, ["the", "cat", "sat", MATH]),
            Links(
                [1, 2, 2],
                0,
                [0, 1, 3],
                0,
                shape="arc",
                rise=[1, 1, 1.5],
                arrows=True,
                color=["blue", "blue", "red"],
            ),
            Text([0.5, 1.5, 2.5], [1, 1, 1.5], ["det", "nsubj", "obl"], boxed=True, size=10),
            axes=False,
        ),
        Chart(
            "Network",
            Links(
                0.5,
                [0, 0, 1, 1],
                2.5,
                [0, 1, 0, 1],
                shape="flow",
                values=[1, -1, 0.5, -0.6],
                width=[4, 4, 2, 2],
                names=list("abcd"),
            ),
            [
                Image(
                    x * (row - 0.5) + y * (column - 1),
                    x=(column - 0.3 + 0.2, column + 0.5),
                    y=(row - 0.3, row + 0.3),
                    scale="diverging",
                    outline=True,
                    smooth=True,
                )
                for row in (0, 1)
                for column in (0, 2.6)
            ],
            axes=False,
            equal=True,
        ),
        Chart("Layers", Bars(layers, [5, 4, 3, 2, 1], horizontal=True), x="norm"),
        Chart(
            "Sweep",
            Image(random.random((3, 4)), x=(1e-4, 1), y=(0, 3), label="loss"),
            log_x=True,
            x="lr",
        ),
        Chart("Average", note="This lab keeps no averaged parameters."),
    ]
