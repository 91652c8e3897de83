"""Attachment scores, counted as in the CoNLL 2018 shared task."""

from __future__ import annotations

from collections.abc import Sequence

from labkit.apps.parsing.vocabulary import universal
from labkit.data.conllu import Sentence


def attachment_scores(predicted: Sequence[Sentence], gold: Sequence[Sentence]) -> dict[str, float]:
    """The share of words with the right head (`uas`), and with the right label too (`las`).

    Every word counts, punctuation included, and labels are compared without their subtypes.

    >>> gold = lk.parsing.Sentence(["Dogs", "bark"], ["NOUN", "VERB"], [2, 0], ["nsubj", "root"])
    >>> lk.parsing.attachment_scores([gold.with_tree([2, 0], ["obj", "root"])], [gold])
    {'uas': 1.0, 'las': 0.5}
    """
    if len(predicted) != len(gold):
        raise ValueError(f"There are {len(predicted)} parses for {len(gold)} gold sentences.")
    words = attached = labelled = 0
    for number, (parse, truth) in enumerate(zip(predicted, gold)):
        if parse.words != truth.words:
            raise ValueError(
                f"Parse {number} is of {parse!r}, but gold sentence {number} is {truth!r}. "
                "Give both lists in the same order."
            )
        for (head, label), (gold_head, gold_label) in zip(arcs(parse), arcs(truth)):
            words += 1
            attached += head == gold_head
            labelled += head == gold_head and label == gold_label
    total = words or float("nan")
    return {"uas": attached / total, "las": labelled / total}


def arcs(sentence: Sentence) -> list[tuple[int, str]]:
    """Each word's head and universal label."""
    if not isinstance(sentence, Sentence):
        raise TypeError(f"Expected a Sentence, as read_conllu gives them, but got {sentence!r}.")
    if sentence.heads is None or sentence.labels is None:
        raise ValueError(f"{sentence!r} has no tree. Training and scoring need parsed sentences.")
    return list(zip(sentence.heads, map(universal, sentence.labels)))
