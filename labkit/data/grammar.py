"""A small grammar of English-like sentences whose trees cannot be told from their tags.

In "the cook ate the soup with a spoon" the spoon belongs to the eating, and in "the cook ate the
soup with a dumpling" the dumpling belongs to the soup. Only the last noun tells the two apart, and
adjectives can put it beyond the four words that a parser sees ahead. A few nouns go either way,
so no parser gets every word right.
"""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from labkit.data.conllu import Sentence

_Item = TypeVar("_Item")

_PEOPLE = "cook child farmer pilot nurse poet sailor teacher".split()
_PRONOUNS = "she he they we".split()
_DETERMINERS = "the the that this".split()
_ADJECTIVES = "small big plain strange fine new cheap heavy".split()
_ADVERBS = "slowly often never gladly".split()
_PLACES = "kitchen garden market harbour".split()
_SAYING = "said knew thought".split()


class _Scene(NamedTuple):
    verbs: str
    objects: str
    tools: str  # "with" one of these tells how it was done
    parts: str  # "with" one of these tells which object it was
    either: str


_SCENES = (
    _Scene("ate tasted served", "soup salad pie", "spoon fork ladle", "dumpling crust", "cracker"),
    _Scene("saw watched filmed", "man woman dancer", "camera lens", "hat beard scarf", "telescope"),
    _Scene("opened broke fixed", "box door chest", "hammer crowbar", "lid label hinge", "key"),
    _Scene("drew painted sketched", "house boat barn", "pencil brush", "roof flag window", "stick"),
)


@dataclass(eq=False)
class _Word:
    form: str
    tag: str
    label: str = "root"
    head: _Word | None = None


def generate(count: int, seed: int) -> list[Sentence]:
    """That many different sentences, the same ones on every machine."""
    grammar = _Grammar(seed)
    sentences: dict[tuple[str, ...], Sentence] = {}
    while len(sentences) < count:
        sentence = grammar.sentence()
        sentences.setdefault(sentence.words, sentence)
    return list(sentences.values())


class _Grammar:
    """The rules that draw a sentence. Each returns its words in order, with their heads set."""

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed).random  # the one method whose numbers Python keeps fixed

    def pick(self, items: Sequence[_Item]) -> _Item:
        return items[int(self.random() * len(items))]

    def sentence(self) -> Sentence:
        root = _Word("", "VERB")
        if self.random() < 0.15:
            root.form = self.pick(_SAYING)
            words = [*self.subject(root), root, *self.clause(_Word("", "VERB", "ccomp", root))]
        else:
            words = self.clause(root)
        words.append(_Word(".", "PUNCT", "punct", root))
        return Sentence(
            [word.form for word in words],
            [word.tag for word in words],
            [0 if word.head is None else words.index(word.head) + 1 for word in words],
            [word.label for word in words],
            comments=[f"text = {' '.join(word.form for word in words)}"],
        )

    def clause(self, verb: _Word) -> list[_Word]:
        scene = self.pick(_SCENES)
        verb.form = self.pick(scene.verbs.split())
        words = self.subject(verb)
        if self.random() < 0.15:
            words.append(_Word(self.pick(_ADVERBS), "ADV", "advmod", verb))
        words += [verb, *self.noun(scene.objects.split(), "obj", verb, self.pick([0, 0, 0, 1]))]
        thing = words[-1]
        if self.random() < 0.85:
            label, head, nouns = self.pick(
                [("obl", verb, scene.tools), ("nmod", thing, scene.parts)]
            )
            nouns = scene.either if self.random() < 0.06 else nouns
            words += self.phrase("with", nouns.split(), label, head, self.pick([0, 1, 2, 2, 3]))
        if self.random() < 0.2:
            words += self.phrase(self.pick(["in", "near"]), _PLACES, "obl", verb, 0)
        return words

    def subject(self, verb: _Word) -> list[_Word]:
        if self.random() < 0.5:
            return [_Word(self.pick(_PRONOUNS), "PRON", "nsubj", verb)]
        return self.noun(_PEOPLE, "nsubj", verb, 0)

    def phrase(
        self, preposition: str, nouns: list[str], label: str, head: _Word, adjectives: int
    ) -> list[_Word]:
        words = self.noun(nouns, label, head, adjectives)
        return [_Word(preposition, "ADP", "case", words[-1]), *words]

    def noun(self, nouns: list[str], label: str, head: _Word, adjectives: int) -> list[_Word]:
        noun = _Word(self.pick(nouns), "NOUN", label, head)
        words = [_Word(self.pick(_DETERMINERS), "DET", "det", noun)]
        unused = list(_ADJECTIVES)
        for _ in range(adjectives):
            words.append(_Word(self.pick(unused), "ADJ", "amod", noun))
            unused.remove(words[-1].form)
        return [*words, noun]
