"""A left-to-right tagger that cannot look ahead: the smallest model that shows label bias."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from labkit.apps.parsing.beam import Task
from labkit.apps.parsing.search import beam_search
from labkit.apps.parsing.vocabulary import pad
from labkit.data.conllu import Sentence
from labkit.data.treebanks import Treebank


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


def label_bias() -> Treebank:
    """Two sentences, `a b c` tagged A B C and `a b e` tagged A D E, as train, dev and test.

    The tag of `b` depends on the word after it, which a `Tagger` has not yet seen.

    >>> [sentence.tags for sentence in lk.parsing.label_bias().train]
    [('A', 'B', 'C'), ('A', 'D', 'E')]
    """
    both = [Sentence(list("abc"), list("ABC")), Sentence(list("abe"), list("ADE"))]
    return Treebank(both, list(both), list(both))


class Tagger(nn.Module):
    """A table with one score for each (word, tag before it, tag) of these sentences.

    It trains as a `Parser` does, with `local_lab` or `global_lab`.

    >>> data = lk.parsing.label_bias()
    >>> tagger = lk.parsing.Tagger(data.train)
    >>> lk.parsing.global_lab(tagger, data).fit(epochs=30, progress=False)
    >>> tagger.tag(["a", "b", "c"]), tagger.tag(["a", "b", "e"])
    (['A', 'B', 'C'], ['A', 'D', 'E'])
    """

    is_global: Tensor

    def __init__(self, sentences: Sequence[Sentence]) -> None:
        super().__init__()
        self.words = tuple(sorted({word for sentence in sentences for word in sentence.words}))
        self.tags = tuple(sorted({tag for sentence in sentences for tag in sentence.tags}))
        self.system = LeftToRight(len(self.tags))
        self.action_names = self.tags
        # Each axis that is looked up has a last place, -1: for a word that was never seen, and
        # for the start of the sentence.
        shape = (len(self.words) + 1, len(self.tags) + 1, len(self.tags))
        self.table = nn.Parameter(torch.zeros(shape))
        self.register_buffer("is_global", torch.tensor(False))

    def encode(self, sentences: Sequence[Sentence]) -> dict[str, Tensor]:
        """The arguments of `task`: word numbers [sentences, words], and the lengths."""
        numbers = {word: number for number, word in enumerate(self.words)}
        words = pad([[numbers.get(word, -1) for word in s.words] for s in sentences], -1)
        return {
            "words": torch.from_numpy(words).to(self.table.device),
            "lengths": torch.tensor([len(sentence) for sentence in sentences]),
        }

    def gold(self, sentence: Sentence) -> list[int]:
        """The actions that give the sentence its own tags."""
        if unknown := sorted(set(sentence.tags) - set(self.tags)):
            raise ValueError(
                f"{sentence!r} has the tags {unknown}, and the tagger only {list(self.tags)}. "
                "Build the tagger from sentences that hold every tag."
            )
        return [self.tags.index(tag) for tag in sentence.tags]

    def task(self, words: Tensor, lengths: Tensor) -> Task:
        """A batch of encoded sentences, ready for `beam_search` or `gold_scores`."""

        def score(features: np.ndarray, sentences: np.ndarray) -> Tensor:
            place, last_tag = torch.from_numpy(features).T
            place = place.clamp(max=words.shape[1] - 1)  # a finished state's scores are not used
            return self.table[words[torch.from_numpy(sentences), place], last_tag]

        return Task(self.system, self.system.start(lengths.cpu().numpy()), score)

    def tag(self, words: Sequence[str], *, width: int = 8) -> list[str]:
        """The best tags that a beam of this width finds."""
        return self._tag_all([Sentence(words, ["_"] * len(words))], width)[0]

    def evaluate(self, sentences: Sequence[Sentence], *, width: int = 8) -> dict[str, float]:
        """Tag the sentences, and compare with their own tags: `tag_accuracy`."""
        found = zip(sentences, self._tag_all(sentences, width))
        right = [tag == gold for sentence, tags in found for tag, gold in zip(tags, sentence.tags)]
        return {"tag_accuracy": sum(right) / len(right)}

    def _tag_all(self, sentences: Sequence[Sentence], width: int) -> list[list[str]]:
        beam = beam_search(self.task(**self.encode(sentences)), width, local=not self.is_global)
        return [[self.tags[action] for action in row[row >= 0]] for row in beam.best_actions()]
