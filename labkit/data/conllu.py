"""Sentences with dependency trees, and the CoNLL-U files that hold them."""

from __future__ import annotations

import codecs
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path

from labkit.data.files import write_atomically

FIELDS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_FORM, _TAG, _HEAD, _LABEL, _DEPS, _MISC = 1, 3, 6, 7, 8, 9
# Attributes in MISC that describe the file's tree: constructions, and remarks on arcs.
_OF_THE_TREE = {
    *("Cxn", "CxnElt", "Promoted", "FlatType", "TemporalNPAdjunct", "Depictive"),
    *("CheckAttachment", "CheckReln", "ManuallyChecked"),
}
_BREAKS = frozenset("\t\n\r")
_COREFERENCE = {"Entity", "Bridge", "SplitAnte"}
# The `sent_id` and `text` below this comment are the writer's own, and are not read back.
_ADDED = "# added by labkit"


@dataclass(frozen=True, init=False, repr=False)
class Sentence:
    """Words and their tags, with a tree if one is known. `len` counts the words.

    Words count from 1: `heads[i]` is the number of word i + 1's head, and 0 for the root. `heads`
    and `labels` are None in a sentence that is not parsed. What else a file said of the sentence
    (comments, lemmas, multiword tokens, empty nodes) is kept, and is written out again.

    >>> sentence = lk.parsing.Sentence(["Dogs", "bark"], ["NOUN", "VERB"])
    >>> sentence.with_tree([2, 0], ["nsubj", "root"])
    Sentence('Dogs bark', heads=[2, 0])
    """

    words: tuple[str, ...]
    tags: tuple[str, ...]
    heads: tuple[int, ...] | None
    labels: tuple[str, ...] | None
    comments: tuple[str, ...]
    _lines: tuple[str, ...] = field(compare=False)  # as in the file, without the comments

    def __init__(
        self,
        words: Iterable[str],
        tags: Iterable[str],
        heads: Iterable[int] | None = None,
        labels: Iterable[str] | None = None,
        *,
        comments: Iterable[str] = (),
    ) -> None:
        words, tags = _texts("words", words), _texts("tags", tags)
        if not words:
            raise ValueError("A sentence needs at least one word.")
        if heads is not None:
            heads = tuple(heads)
            labels = ("_",) * len(heads) if labels is None else _texts("labels", labels)
            check_tree(heads)
            heads = tuple(map(int, heads))
        elif labels is not None:
            raise ValueError("Labels name arcs, so they need heads. Give both or neither.")
        for name, values in (("tags", tags), ("heads", heads), ("labels", labels)):
            if values is not None and len(values) != len(words):
                raise ValueError(f"{len(words)} words need as many {name}, not {len(values)}.")
        if isinstance(comments, str):
            comments = [comments]
        lines = [line for comment in comments for line in re.split("\r\n|\r|\n", comment)]
        comments = tuple(line if line.startswith("#") else f"# {line}" for line in lines)
        vars(self).update(
            words=words, tags=tags, heads=heads, labels=labels, comments=comments, _lines=()
        )

    def __len__(self) -> int:
        return len(self.words)

    def __repr__(self) -> str:
        tree = "" if self.heads is None else f", heads={list(self.heads)}"
        return f"Sentence({' '.join(self.words)!r}{tree})"

    def with_tree(self, heads: Iterable[int], labels: Iterable[str] | None = None) -> Sentence:
        """A copy with this tree, and without what a file said of the old one.

        That is the enhanced graph (DEPS and empty nodes) and attributes such as `Cxn` in MISC.
        """
        sentence = Sentence(self.words, self.tags, heads, labels, comments=self.comments)
        vars(sentence).update(_lines=tuple(_without_tree(self._lines)))
        return sentence


def _without_tree(lines: Sequence[str]) -> Iterator[str]:
    rows = [line.split("\t") for line in lines]
    cuts_mentions = any("." in row[0] and "Entity=" in row[_MISC] for row in rows)
    stale = _OF_THE_TREE | _COREFERENCE if cuts_mentions else _OF_THE_TREE
    for row in rows:
        if row[0].isdigit():
            misc = [item for item in row[_MISC].split("|") if item.split("=")[0] not in stale]
            row[_HEAD:] = "_", "_", "_", "|".join(misc) or "_"
        if "." not in row[0]:
            yield "\t".join(row)


def _texts(name: str, values: Iterable[str]) -> tuple[str, ...]:
    if isinstance(values, str):
        raise TypeError(f"{name} must be a list with one text a word, not the text {values!r}.")
    values = tuple(values)
    for value in values:
        if not isinstance(value, str) or not value or not _BREAKS.isdisjoint(value):
            raise ValueError(
                f"Each of the {name} must be a text that is not empty and has no tab or line "
                f"break, but one is {value!r}."
            )
    return values


def check_tree(heads: Sequence[int]) -> None:
    if fault := _tree_fault(heads):
        raise ValueError(f"The heads {list(heads)} are not a tree: {fault[1]}.")


def _tree_fault(heads: Sequence[int]) -> tuple[int, str] | None:
    """None if the heads form a tree with one root; else the word at fault and what is wrong."""
    for word, head in enumerate(heads, 1):
        if not (type(head) is int or isinstance(head, Integral)) or not 0 <= head <= len(heads):
            return word, f"the head of word {word} is {head}, out of the range 0 to {len(heads)}"
    reached_from = [-1] + [0] * len(heads)
    for first in range(1, len(heads) + 1):
        word = first
        while not reached_from[word]:
            reached_from[word] = first
            word = heads[word - 1]
        if reached_from[word] == first:
            cycle = [word]
            while len(cycle) == 1 or cycle[-1] != word:
                cycle.append(heads[cycle[-1] - 1])
            return word, f"the heads form a cycle, {' -> '.join(map(str, cycle))}"
    roots = [word for word, head in enumerate(heads, 1) if head == 0]
    if len(roots) > 1:
        first, second = roots[:2]
        return second, f"words {first} and {second} both have head 0, and a tree has one root"
    return None if roots else (0, "there is no word")


def read_conllu(path: str | os.PathLike[str]) -> list[Sentence]:
    """Read a CoNLL-U file. A fault in it is a ValueError with the file and the line.

    >>> lk.parsing.write_conllu(lk.datasets.treebank().dev, "dev.conllu")
    >>> lk.parsing.read_conllu("dev.conllu") == lk.datasets.treebank().dev
    True
    """
    path = Path(path).expanduser()
    return [_sentence(path, block) for block in _blocks(_decoded(path))]


def write_conllu(sentences: Iterable[Sentence], path: str | os.PathLike[str]) -> None:
    """Write sentences as CoNLL-U. The file is replaced only once all of them are written.

    A sentence that came from no file gets the comments `sent_id` and `text`, which the format
    requires. Beside sentences with an enhanced graph, a new tree is repeated in DEPS, since the
    format wants a graph in all sentences or in none.

    >>> sentence = lk.parsing.Sentence(["Go"], ["VERB"], [0], ["root"])
    >>> lk.parsing.write_conllu([sentence], "go.conllu")
    >>> lk.parsing.read_conllu("go.conllu")
    [Sentence('Go', heads=[0])]
    """
    if isinstance(sentences, str | os.PathLike):
        raise TypeError("The sentences come first: write_conllu(sentences, path).")
    sentences = [sentences] if isinstance(sentences, Sentence) else list(sentences)
    for sentence in sentences:
        if not isinstance(sentence, Sentence):
            raise TypeError(f"Only a Sentence can be written as CoNLL-U, not {sentence!r}.")
    enhanced = any(row[_DEPS] != "_" for sentence in sentences for row in _rows(sentence))
    text = "".join(_serialized(*item, enhanced) for item in enumerate(sentences, 1))
    write_atomically(path, lambda partial: partial.write_bytes(text.encode()))


def _rows(sentence: Sentence) -> list[list[str]]:
    rows = [line.split("\t") for line in sentence._lines if line != _ADDED]
    return rows or [[str(word), *"_" * 9] for word in range(1, len(sentence) + 1)]


def _serialized(number: int, sentence: Sentence, enhanced: bool) -> str:
    rows, comments = _rows(sentence), list(sentence.comments)
    for index, row in enumerate(row for row in rows if row[0].isdigit()):
        row[_FORM], row[_TAG] = sentence.words[index], sentence.tags[index]
        if sentence.heads and sentence.labels and row[_HEAD] == "_":  # not the file's own tree
            row[_HEAD], row[_LABEL] = str(sentence.heads[index]), sentence.labels[index]
            row[_DEPS] = f"{row[_HEAD]}:{row[_LABEL]}" if enhanced else "_"
    if not sentence._lines or _ADDED in sentence._lines:
        required = {"sent_id": f"labkit-{number}", "text": " ".join(sentence.words)}
        given = {comment.split("=")[0].strip("# ") for comment in comments}
        added = [f"# {key} = {value}" for key, value in required.items() if key not in given]
        comments += [_ADDED, *added] if added else []
    return "\n".join([*comments, *map("\t".join, rows)]) + "\n\n"


def _decoded(path: Path) -> str:
    content = path.read_bytes()
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise _fault(path, line, "this is not UTF-8 text. Save the file as UTF-8") from None


def _blocks(text: str) -> Iterator[list[tuple[int, str]]]:
    """Each sentence's lines, with their numbers."""
    block: list[tuple[int, str]] = []
    # Not splitlines(): it also breaks at characters that a word may hold, such as U+2028.
    for number, line in enumerate(re.split("\r*\n|\r", text), 1):
        line = line.lstrip("\ufeff")  # files that were joined end to end each bring a mark
        if line.strip():
            block.append((number, line))
        elif block and not block[-1][1].startswith("#"):
            yield block
            block = []
    if any(not line.startswith("#") for _, line in block):
        yield block


def _sentence(path: Path, block: list[tuple[int, str]]) -> Sentence:
    rows: list[list[str]] = []
    lines: list[str] = []
    comments, numbers, heads = [], [], []
    for number, line in block:
        if line.startswith("#"):
            if line == _ADDED:
                lines.append(line)
            elif _ADDED not in lines or not line.startswith(("# sent_id = labkit-", "# text =")):
                comments.append(line)
            continue
        row, word, head = _row(path, number, line)
        lines.append("\t".join(row))
        if isinstance(word, tuple):  # a multiword token or an empty node: not a word of the tree
            continue
        if word != len(rows) + 1:
            hint = " A blank line must come before a new sentence" if word == 1 else ""
            raise _fault(path, number, f"the ID is {row[0]}, where {len(rows) + 1} is due.{hint}")
        numbers.append(number)
        rows.append(row)
        heads.append(head)
    if not rows:
        raise _fault(path, block[-1][0], "this sentence has no word")
    known = [head for head in heads if head is not None]
    if known and None in heads:
        raise _fault(path, numbers[heads.index(None)], "this word has no head, but others have")
    if known and (fault := _tree_fault(known)):
        raise _fault(path, numbers[fault[0] - 1], fault[1])
    columns = list(zip(*rows))
    tree = (known, columns[_LABEL]) if known else (None, None)
    sentence = Sentence(columns[_FORM], columns[_TAG], *tree, comments=comments)
    vars(sentence).update(_lines=tuple(lines))
    return sentence


def _row(path: Path, number: int, line: str) -> tuple[list[str], object, int | None]:
    """A line's ten fields, its ID and its head."""
    from conllu.exceptions import ParseException
    from conllu.parser import parse_id_value, parse_int_value

    # The library's own splitting lets a short line pass, and cuts a word at two spaces.
    row = line.strip(" \t").split("\t")
    if len(row) != len(FIELDS):
        raise _fault(path, number, f"a line needs 10 fields with tabs between, but has {len(row)}")
    if "" in row:
        raise _fault(path, number, f"{FIELDS[row.index('')].upper()} is empty. Write _ for nothing")
    try:
        word = parse_id_value(row[0])
    except ParseException:
        raise _fault(path, number, f"the ID {row[0]!r} is not like 3, 3-4 or 3.1") from None
    try:
        return row, word, parse_int_value(row[_HEAD])
    except ParseException:
        raise _fault(path, number, f"the head {row[_HEAD]!r} is not a word's number") from None


def _fault(path: Path, line: int, problem: str) -> ValueError:
    return ValueError(f"{path}, line {line}: {problem.rstrip('.')}.")
