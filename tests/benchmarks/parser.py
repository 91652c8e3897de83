"""The parser on UD English-EWT: local and greedy, local with a beam, and global with a beam.

Gold universal tags, every word counted, labels without subtypes. The settings and epoch counts
were chosen on the dev set; the table is of the test set. The treebank is downloaded, or read from
LABKIT_DATA. `--epochs 1 1` gives a quick check.
"""

import argparse
import copy
import time
from contextlib import contextmanager

import numpy as np
import torch

import labkit as lk

LOCAL_EPOCHS, GLOBAL_EPOCHS = 10, 8
WIDTH = 8


@contextmanager
def timed():
    seconds = {}
    cpu, wall = time.process_time(), time.perf_counter()
    yield seconds
    seconds.update(cpu=time.process_time() - cpu, wall=time.perf_counter() - wall)


def train(name, build, epochs):
    """The trained parser. The time includes encoding the data, and scoring dev at each epoch."""
    with timed() as seconds:
        lab = build()
        for epoch in range(1, epochs + 1):
            lab.fit(epochs=1, progress=False)
            dev = lab.history.epochs.iloc[-1]
            scores = f"dev UAS {100 * dev.val_uas:.2f}, LAS {100 * dev.val_las:.2f}"
            print(f"{name} epoch {epoch}: loss {dev.loss:.3f}, {scores}", flush=True)
    print(f"{name} training: {seconds['cpu']:.0f} s of CPU, {seconds['wall']:.0f} s of wall time\n")
    return lk.parsing.trained(lab)


def right_heads(parses, sentences):
    return np.array([np.equal(p.heads, s.heads).sum() for p, s in zip(parses, sentences)])


def gain_with_interval(better, baseline, lengths, draws=10_000):
    """The gain in UAS points and its 95% interval, from a paired bootstrap over sentences."""
    generator, difference = np.random.default_rng(0), better - baseline
    samples = (generator.integers(len(lengths), size=len(lengths)) for _ in range(draws))
    gains = [100 * difference[rows].sum() / lengths[rows].sum() for rows in samples]
    return 100 * difference.sum() / lengths.sum(), *np.percentile(gains, [2.5, 97.5])


def report(local, best, sentences):
    lengths = np.array([len(sentence) for sentence in sentences])
    rows = [("local, greedy", local, 1), (f"local, beam {WIDTH}", local, WIDTH)]
    right = []
    print(
        "| parser | UAS | LAS | words a CPU second | words a wall second |\n" + "| --- " * 5 + "|"
    )
    for name, parser, width in [*rows, (f"global, beam {WIDTH}", best, WIDTH)]:
        with timed() as seconds:
            parses = parser.parse_all(sentences, width=width)
        scores = lk.parsing.attachment_scores(parses, sentences)
        right.append(right_heads(parses, sentences))
        speeds = " | ".join(f"{lengths.sum() / seconds[clock]:,.0f}" for clock in ("cpu", "wall"))
        print(f"| {name} | {100 * scores['uas']:.2f} | {100 * scores['las']:.2f} | {speeds} |")
    print()
    for (name, _, _), baseline in zip(rows, right):
        gain, low, high = gain_with_interval(right[-1], baseline, lengths)
        print(f"global over {name}: {gain:+.2f} UAS, 95% interval {low:+.2f} to {high:+.2f}")


def main():
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument(
        "--epochs", type=int, nargs=2, default=[LOCAL_EPOCHS, GLOBAL_EPOCHS], help="local, global"
    )
    options.add_argument("--threads", type=int, default=1)
    options.add_argument("--save", help="a file for the global parser")
    arguments = options.parse_args()
    torch.set_num_threads(arguments.threads)
    try:
        treebank = lk.datasets.treebank("en_ewt")
    except OSError as error:
        raise SystemExit(str(error)) from None
    print(f"{treebank}, torch {torch.__version__}, {arguments.threads} thread(s)\n")

    torch.manual_seed(0)
    parser = lk.parsing.Parser(treebank.train)
    local = train("local", lambda: lk.parsing.local_lab(parser, treebank), arguments.epochs[0])
    best = train(
        "global",
        lambda: lk.parsing.global_lab(copy.deepcopy(local), treebank, width=WIDTH),
        arguments.epochs[1],
    )
    if arguments.save:
        best.save(arguments.save)
    report(local, best, treebank.test)


if __name__ == "__main__":
    main()
