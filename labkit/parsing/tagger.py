"""A left-to-right tagger that cannot look ahead: the smallest model that shows label bias."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from labkit.parsing.beam import Task
from labkit.parsing.search import beam_search
from labkit.parsing.vocabulary import pad


class LeftToRight:
    """The transition system of tagging: action k gives the next word tag k.

    >>> system = lk.parsing.LeftToRight(tags=3)
    >>> system.features(system.apply(system.start([2]), [1]))  # next word, last tag
    array([[1, 1]])
    """

    def __init__(self, tags: int) -> None:
        if tags < 1:
            raise ValueError(f"A tagger needs at least one tag, not {tags}.")
        self.tags = tags

    def __repr__(self) -> str:
        return f"LeftToRight(tags={self.tags})"

    def start(self, lengths: ArrayLike) -> np.ndarray:
        """The first state for sentences of these lengths."""
        layout = [("length", np.int64), ("next", np.int64), ("last_tag", np.int64)]
        states = np.zeros(np.shape(lengths), dtype=layout)
        states["length"], states["last_tag"] = lengths, -1
        return states

    def legal(self, states: np.ndarray) -> np.ndarray:
        """Every tag, until the words run out."""
        return (states["next"] < states["length"])[:, None].repeat(self.tags, axis=1)

    def apply(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Tag one word in each state, in place."""
        states["next"] += 1
        states["last_tag"] = actions
        return states

    def features(self, states: np.ndarray) -> np.ndarray:
        """The place of the next word, from 0, and the tag before it, or -1."""
        return np.column_stack([states["next"], states["last_tag"]])


class Tagger(nn.Module):
    """A table with one score for each (word, tag before it, tag).

    >>> tagger = lk.parsing.Tagger(words=["a", "b"], tags=["A", "B"])
    >>> tagger.table.data[tagger.words.index("b"), :, tagger.tags.index("B")] = 1
    >>> tagger.tag(["b", "b"])
    ['B', 'B']
    """

    is_global: Tensor

    def __init__(self, words: Sequence[str], tags: Sequence[str]) -> None:
        super().__init__()
        self.words, self.tags = tuple(words), tuple(tags)
        self.system = LeftToRight(len(tags))
        # On the middle axis, the last place (-1) stands for the start of the sentence.
        self.table = nn.Parameter(torch.zeros(len(words), len(tags) + 1, len(tags)))
        self.register_buffer("is_global", torch.tensor(False))

    def encode(self, sentences: Sequence[Sequence[str]]) -> Tensor:
        """Word numbers for `task`, [sentences, words] and padded with -1."""
        if unknown := {word for words in sentences for word in words} - set(self.words):
            raise ValueError(f"The tagger knows {list(self.words)}, but not {sorted(unknown)}.")
        numbers = pad([[self.words.index(word) for word in words] for words in sentences], -1)
        return torch.from_numpy(numbers).to(self.table.device)

    def task(self, words: Tensor) -> Task:
        """A batch of encoded sentences, ready for `beam_search` or `gold_scores`."""
        lengths = (words >= 0).sum(1).cpu().numpy()

        def score(features: np.ndarray, sentences: np.ndarray) -> Tensor:
            place, last_tag = torch.from_numpy(features).T
            place = place.clamp(max=words.shape[1] - 1)  # a finished state's scores are not used
            return self.table[words[torch.from_numpy(sentences), place], last_tag]

        return Task(self.system, self.system.start(lengths), score)

    def tag(self, words: Sequence[str], *, width: int = 8) -> list[str]:
        """The best tags that a beam of this width finds."""
        if not len(words):
            return []
        beam = beam_search(self.task(self.encode([words])), width, local=not self.is_global)
        return [self.tags[action] for action in beam.best_actions()[0]]
