"""The dependency parser: a vocabulary, the arc-standard rules and a network, in one module."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from labkit.apps.parsing.arc_standard import ArcStandard, lift
from labkit.apps.parsing.beam import Beam, Task
from labkit.apps.parsing.network import Network
from labkit.apps.parsing.scores import arcs, attachment_scores
from labkit.apps.parsing.search import beam_search, check_search
from labkit.apps.parsing.vocabulary import NOTHING, RESERVED, Vocabulary
from labkit.data.conllu import Sentence
from labkit.data.files import write_atomically

FORMAT, VERSION = "labkit.parser", 1
BATCH_WORDS = 1000  # decoded at once: enough to keep numpy busy, few enough to stay in the cache
BATCH_PATHS = 4096

Tagged = Sentence | Iterable[tuple[str, str]]


class Parser(nn.Module):
    """A transition-based dependency parser, with the vocabulary of its training sentences.

    `hidden` gives the widths of the ReLU layers. Words seen fewer than `min_count` times share
    one embedding. Train it with `local_lab`, and then with `global_lab`. It remembers which came
    last in `is_global`, and adds up raw scores or log-probabilities to match.

    >>> treebank = lk.datasets.treebank()
    >>> parser = lk.parsing.Parser(treebank.train, hidden=[32], dropout=0.1)
    >>> lk.parsing.local_lab(parser, treebank, updater=lk.Adam(0.01)).fit(epochs=2, progress=False)
    >>> parser.parse([("she", "PRON"), ("ate", "VERB"), ("the", "DET"), ("pear", "NOUN")])
    Sentence('she ate the pear', heads=[2, 0, 4, 2])
    """

    is_global: Tensor

    def __init__(
        self,
        sentences: Sequence[Sentence] | Vocabulary,
        *,
        hidden: int | Sequence[int] = (256,),
        dropout: float = 0.3,
        min_count: int = 2,
    ) -> None:
        super().__init__()
        hidden = [hidden] if isinstance(hidden, int) else list(hidden)
        if not hidden or not all(isinstance(units, int) and units > 0 for units in hidden):
            raise ValueError(f"hidden must list one or more layer widths, as [256], not {hidden}.")
        if not 0 <= dropout < 1:
            raise ValueError(f"dropout must be at least 0 and below 1, not {dropout}.")
        if not isinstance(sentences, Vocabulary):
            if not isinstance(sentences, Sequence) or not sentences:
                raise ValueError(
                    "A parser takes its vocabulary from a list of training sentences, such as "
                    f"treebank.train, but got {sentences!r}."
                )
            for sentence in sentences:
                arcs(sentence)  # refuses whatever is not a parsed sentence
            sentences = Vocabulary.of(sentences, min_count)
        self.vocabulary = vocabulary = sentences
        self.system = ArcStandard(vocabulary.labels)
        self.action_names = self.system.names
        words, tags = len(vocabulary.words) + RESERVED, len(vocabulary.tags) + RESERVED
        self.network = Network(words, tags, len(vocabulary.labels), hidden, dropout)
        self.register_buffer("is_global", torch.tensor(False))

    def extra_repr(self) -> str:
        return repr(self.vocabulary)

    def encode(self, sentences: Sequence[Sentence]) -> dict[str, Tensor]:
        """The arguments of `task`: word and tag numbers, [sentences, words] and padded with 0."""
        words, tags = map(torch.from_numpy, self.vocabulary.encode(sentences))
        return {"words": words.to(self.is_global.device), "tags": tags.to(self.is_global.device)}

    def gold(self, sentence: Sentence) -> list[int]:
        """The actions that build the sentence's tree, with crossing arcs lifted.

        A label that training never saw cannot be built, and the first one stands in for it.
        """
        heads, labels = zip(*arcs(sentence))
        numbers = [max(number, 0) for number in self.vocabulary.label_numbers(labels)]
        return self.system.oracle(lift(heads), numbers)

    def task(self, words: Tensor, tags: Tensor) -> Task:
        """A batch of encoded sentences, ready for `beam_search` or `gold_scores`."""
        lengths = (words != NOTHING).sum(1).cpu().numpy()
        return Task(self.system, self.system.start(lengths), self.network.scorer(words, tags))

    def parse(self, sentence: Tagged, *, width: int = 8) -> Sentence:
        """Parse a `Sentence`, or a list of (word, tag) pairs, with a beam of this width."""
        return self.parse_all([sentence], width=width)[0]

    def parse_all(self, sentences: Iterable[Tagged], *, width: int = 8) -> list[Sentence]:
        """Parse many sentences, far faster than one by one. Trees that they have are ignored."""
        check_search(width, None, training=False)
        parses = [_as_sentence(sentence) for sentence in sentences]
        self._warn_of_foreign_tags(parses)
        for batch in _batches(parses, width):
            beam = self._decode([parses[row] for row in batch], width)
            for row, state in zip(batch, beam.states):
                words = slice(1, len(parses[row]) + 1)
                labels = [self.system.labels[label] for label in state["labels"][words]]
                parses[row] = parses[row].with_tree(state["heads"][words].tolist(), labels)
        return parses

    def actions(self, sentence: Tagged, *, width: int = 8) -> list[int]:
        """The actions by which `parse` gets its tree, as places in `action_names`."""
        return self._decode([_as_sentence(sentence)], width).best_actions()[0].tolist()

    def _decode(self, sentences: list[Sentence], width: int) -> Beam:
        with evaluating(self):
            return beam_search(self.task(**self.encode(sentences)), width, local=not self.is_global)

    def evaluate(self, sentences: Sequence[Sentence], *, width: int = 8) -> dict[str, float]:
        """Parse the sentences, and compare with their own trees: `uas` and `las`."""
        return attachment_scores(self.parse_all(sentences, width=width), sentences)

    def _warn_of_foreign_tags(self, sentences: list[Sentence]) -> None:
        known = set(self.vocabulary.tags)
        foreign = [tag for sentence in sentences for tag in sentence.tags if tag not in known]
        if 2 * len(foreign) > sum(map(len, sentences)):
            warnings.warn(
                f"Most of these tags, such as {foreign[0]!r}, were never seen in training, so the "
                f"parses are guesses. Use the parser's tags: {', '.join(self.vocabulary.tags)}.",
                stacklevel=3,
            )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write weights and vocabulary to one safetensors file, which holds no code."""
        header = {
            "version": VERSION,
            "vocabulary": asdict(self.vocabulary),
            "hidden": self.network.units,
            "dropout": self.network.dropout,
        }
        tensors = {name: value.cpu().contiguous() for name, value in self.state_dict().items()}
        content = save(tensors, {FORMAT: json.dumps(header)})
        write_atomically(path, lambda partial: partial.write_bytes(content))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Parser:
        """The parser that `save` wrote, on the CPU."""
        path = Path(path).expanduser()
        if not path.is_file():
            raise FileNotFoundError(f"There is no file {path}.")
        try:
            with safe_open(path, "pt") as file:
                header = json.loads((file.metadata() or {})[FORMAT])
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}
            if (version := header["version"]) == VERSION:
                lists = {name: tuple(items) for name, items in header["vocabulary"].items()}
                with torch.device("meta"):  # no weights are drawn, so no random stream moves
                    parser = cls(
                        Vocabulary(**lists), hidden=header["hidden"], dropout=header["dropout"]
                    )
                parser.load_state_dict(tensors, assign=True)
                return parser
        except (SafetensorError, KeyError, ValueError, TypeError, RuntimeError) as error:
            raise ValueError(
                f"{path} is damaged, or was not written by Parser.save. A lab's checkpoint is read "
                "by lab.load."
            ) from error
        raise ValueError(
            f"{path} is in version {version} of the parser format, and this labkit reads version "
            f"{VERSION}. Upgrade labkit."
        )


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Turn off dropout and gradients for a while, then put each module's mode back."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def _as_sentence(sentence: Tagged) -> Sentence:
    if isinstance(sentence, Sentence):
        return sentence
    pairs = list(sentence)
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise TypeError(
            "A sentence to parse is a Sentence, or pairs such as [('Dogs', 'NOUN'), ('bark', "
            f"'VERB')], but got {sentence!r:.80}. Use parse for one, and parse_all for a list."
        )
    return Sentence([word for word, _ in pairs], [tag for _, tag in pairs])


def _batches(sentences: list[Sentence], width: int) -> list[list[int]]:
    """Row numbers in batches of like length, whose searches end at about the same step."""
    batches: list[list[int]] = []
    for row in sorted(range(len(sentences)), key=lambda row: len(sentences[row])):
        capacity = min(BATCH_WORDS // len(sentences[row]), BATCH_PATHS // width)
        if not batches or len(batches[-1]) >= capacity:
            batches.append([])
        batches[-1].append(row)
    return batches
