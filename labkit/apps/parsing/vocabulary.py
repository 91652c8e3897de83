"""The numbers that a parser gives to words, tags and labels."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from labkit.data.conllu import Sentence

NOTHING, ROOT, UNKNOWN = 0, 1, 2  # words and tags are numbered after these
RESERVED = 3
_DIGIT = re.compile(r"\d")


def universal(label: str) -> str:
    """A label without its subtype: nmod for nmod:poss."""
    return label.partition(":")[0]


def _spelling(word: str) -> str:
    return _DIGIT.sub("0", word.lower())


@dataclass(frozen=True, repr=False)
class Vocabulary:
    """The words (in lower case, digits as 0), tags and universal labels seen in training."""

    words: tuple[str, ...]
    tags: tuple[str, ...]
    labels: tuple[str, ...]

    @classmethod
    def of(cls, sentences: Sequence[Sentence], min_count: int) -> Vocabulary:
        counts = Counter(_spelling(word) for sentence in sentences for word in sentence.words)
        labels = {universal(label) for sentence in sentences for label in sentence.labels or ()}
        return cls(
            tuple(sorted(word for word, count in counts.items() if count >= min_count)),
            tuple(sorted({tag for sentence in sentences for tag in sentence.tags})),
            tuple(sorted(labels)),
        )

    def __repr__(self) -> str:
        return f"{len(self.words)} words, {len(self.tags)} tags, {len(self.labels)} labels"

    @cached_property
    def _numbers(self) -> tuple[dict[str, int], dict[str, int], dict[str, int]]:
        return (
            {word: number for number, word in enumerate(self.words, RESERVED)},
            {tag: number for number, tag in enumerate(self.tags, RESERVED)},
            {label: number for number, label in enumerate(self.labels)},
        )

    def encode(self, sentences: Sequence[Sentence]) -> tuple[np.ndarray, np.ndarray]:
        """Word and tag numbers, each [sentences, words] and padded with NOTHING."""
        words, tags, _ = self._numbers
        return (
            pad([[words.get(_spelling(w), UNKNOWN) for w in s.words] for s in sentences], NOTHING),
            pad([[tags.get(tag, UNKNOWN) for tag in s.tags] for s in sentences], NOTHING),
        )

    def label_numbers(self, labels: Sequence[str]) -> list[int]:
        """Each label's number, or -1 if training never saw it."""
        return [self._numbers[2].get(universal(label), -1) for label in labels]


def pad(rows: Sequence[Sequence[int]], filler: int) -> np.ndarray:
    """Lists of unequal length as one array."""
    padded = np.full((len(rows), max(map(len, rows))), filler, dtype=np.int64)
    for target, row in zip(padded, rows):
        target[: len(row)] = row
    return padded
