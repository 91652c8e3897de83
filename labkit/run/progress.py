"""The progress bar of a `fit` outside a notebook."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return getattr(shell, "kernel", None) is not None


@contextmanager
def progress_bar(lab: Any, total: int | None) -> Iterator[None]:
    from tqdm import tqdm

    start, history = lab.iteration, lab.history

    def show() -> None:
        figures = {"epoch": lab.epoch}
        if lab.iteration:
            figures["loss"] = history.values("loss")[-1]
        for name in history.epoch_names if lab.epoch else ():
            if name.startswith("val_"):
                figures[name] = history.epoch_values(name)[-1]
        bar.set_postfix(figures, refresh=False)
        bar.update(lab.iteration - start - bar.n)

    with tqdm(total=total, unit="step") as bar:
        lab._observers.append(show)
        try:
            yield
        finally:
            lab._observers.remove(show)
            show()
