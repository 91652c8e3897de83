"""Tables: accuracy beside scikit-learn's MLP, reading beside pandas, and growth with the rows.

The comparison needs the files in LABKIT_DATA. Each library gets the same rows of five splits and
one hidden layer of 100. scikit-learn reads and encodes them for itself, with a scaled target.
"""

import argparse
import csv
import os
import statistics
import tempfile
import time
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.exceptions import ConvergenceWarning
from sklearn.impute import SimpleImputer
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch import nn

import labkit as lk

EPOCHS = 60
TASKS = [  # file, separator, target, whether it holds labels, columns of no use to scikit-learn
    ("penguins/penguins.csv", ",", "species", True, []),
    ("penguins/penguins_raw.csv", ",", "Species", True, ["Individual ID", "Date Egg"]),
    ("auto_mpg/mpg.csv", ",", "mpg", False, ["name"]),
    ("wine_quality/winequality-red.csv", ";", "quality", False, []),
]


def train_labkit(path, target, labels, seed):
    torch.manual_seed(seed)
    data = lk.Data.from_table(path, target, split_seed=seed)
    outputs = len(data.classes) if labels else 1
    model = nn.Sequential(nn.Linear(len(data.features), 100), nn.ReLU(), nn.Linear(100, outputs))
    lab = lk.Lab(model, data, loss="crossentropy" if labels else "mse")
    lab.fit(epochs=EPOCHS, progress=False)
    return lab


def train_scikit_learn(x, y, labels, seed):
    numbers = list(x.select_dtypes("number"))
    encoder = make_column_transformer(
        (make_pipeline(SimpleImputer(strategy="median"), StandardScaler()), numbers),
        remainder=OneHotEncoder(handle_unknown="ignore", sparse_output=False),
    )
    network = (
        MLPClassifier(random_state=seed)
        if labels
        else TransformedTargetRegressor(
            MLPRegressor(random_state=seed), transformer=StandardScaler()
        )
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # its default is 200 epochs at most
        return make_pipeline(encoder, network).fit(x, y)


def compare(folder):
    print("| table | measure | labkit | scikit-learn | within the target |\n" + "| --- " * 5 + "|")
    for name, separator, target, labels, unused in TASKS:
        x = pd.read_csv(folder / name, sep=separator, na_values="?").drop(columns=unused)
        y = x.pop(target).to_numpy()
        scores = []
        for seed in range(5):
            lab = train_labkit(folder / name, target, labels, seed)
            kept, held = lab.data.rows.numpy(), lab.data.validation.rows.numpy()
            rival = train_scikit_learn(x.iloc[kept], y[kept], labels, seed)
            answers = np.stack([lab.predict(folder / name)[held], rival.predict(x.iloc[held])])
            if labels:
                scores.append(100 * (answers == y[held]).mean(axis=1))
            else:
                scores.append(((answers - y[held]) ** 2).mean(axis=1) ** 0.5)
        ours, theirs = np.mean(scores, axis=0)
        met = ours >= theirs - 2 if labels else ours <= 1.1 * theirs
        measure = "accuracy, %" if labels else "root mean squared error"
        print(f"| {name} | {measure} | {ours:.3g} | {theirs:.3g} | {'yes' if met else 'NO'} |")


def mixed_table(rows):
    """10 columns, with gaps and text."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(rows, 7)).round(4)).add_prefix("x")
    return frame.mask(random.random(frame.shape) < 0.02).assign(
        id=range(rows),
        town=random.choice(["Lima", "Oslo", "Pune"], rows),
        answer=random.choice(["no", "yes"], rows),
    )


def reading(rows=10**6, turns=7):
    """Processor time of `read_table` over that of `pandas.read_csv`, which is told the format."""
    mixed = mixed_table(rows)
    files = {
        "10 columns with gaps and text": (mixed, {}),
        "the same, with semicolons and decimal commas": (mixed, {"sep": ";", "decimal": ","}),
        "the same, with text in quotes": (mixed, {"quoting": csv.QUOTE_NONNUMERIC}),
        "7 columns of floats with all their digits": (mixed.iloc[:, :7] / 3, {}),
        "with a column of distinct texts": (mixed.assign(id="n" + mixed["id"].astype(str)), {}),
    }
    print(f"| {rows:,} rows | pandas, s | labkit, s | ratio |\n" + "| --- " * 4 + "|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "a.csv")
        for name, (frame, options) in files.items():
            frame.to_csv(path, index=False, na_rep="NA", **options)
            options.pop("quoting", None)
            times = [
                (seconds(pd.read_csv, path, **options), seconds(lk.read_table, path))
                for _ in range(turns)
            ]
            theirs, ours = np.median(times, axis=0)
            ratio = statistics.median(ours / theirs for theirs, ours in times)
            print(f"| {name} | {theirs:.2f} | {ours:.2f} | {ratio:.2f} |")


def seconds(function, *arguments, **options):
    start = time.process_time()
    function(*arguments, **options)
    return time.process_time() - start


def cost(path, rows):
    """Processor seconds and peak megabytes of `from_table`."""
    mixed_table(rows).to_csv(path, index=False, na_rep="NA")
    duration = seconds(lk.Data.from_table, path, "answer")
    tracemalloc.start()  # in a run of its own, since tracing is slow
    lk.Data.from_table(path, "answer")
    peak = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    return duration, peak


def growth():
    with tempfile.TemporaryDirectory() as folder:
        _, small, large = [cost(Path(folder, "a.csv"), rows) for rows in (100, 10**5, 10**6)]
    print("| | 100,000 rows | 1,000,000 rows | ratio (10 is linear) |\n" + "| --- " * 4 + "|")
    for name, few, many in zip(["seconds", "peak MB"], small, large):
        print(f"| {name} | {few:,.1f} | {many:,.1f} | {many / few:.1f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["accuracy", "reading", "growth"])
    only = parser.parse_args().only
    torch.set_num_threads(1)
    if only in (None, "accuracy"):
        if folder := os.environ.get("LABKIT_DATA"):
            compare(Path(folder))
        else:
            print("The comparison with scikit-learn was skipped: LABKIT_DATA is not set.")
        print()
    if only in (None, "reading"):
        reading()
        print()
    if only in (None, "growth"):
        growth()


if __name__ == "__main__":
    main()
