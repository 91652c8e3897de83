"""Treebanks: three from Universal Dependencies, and a generated one that needs no network."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from labkit.data.conllu import Sentence, read_conllu
from labkit.data.downloads import fetch
from labkit.data.grammar import generate

_UD = "https://raw.githubusercontent.com/UniversalDependencies"


class _Source(NamedTuple):
    url: str
    train: str  # the SHA-256 of each file
    dev: str
    test: str


_SOURCES = {
    "en_ewt": _Source(
        f"{_UD}/UD_English-EWT/15d613d8447b3478787d4c278730a1e48a945efb",
        "3fb78e2b55482c8ee00caa653af436c88c9e5bc9a73ce26e4ae3ddc79d2b7e7b",
        "531a54ff90d6ab12201c5a50c3e78e6ddac4de69abc4bce5d275d3cd29efe2b6",
        "e266e515a0a7547657ed3d90d9ba46487d6bd251f27ad4269d4e8a427c8555cd",
    ),
    "en_atis": _Source(
        f"{_UD}/UD_English-Atis/d1b43fe134cae17f65147e69accdf57c521d8af8",
        "bf34cac75bf90593720fb7e06fcecb4f3fbaf325e7a2ceefbcca10771f56ac72",
        "ba9ed59a6cf862c695043b64053194277023270ac46ad7b5182b90baee7cfee0",
        "5d076b73ee57d30170f8e43434e14012f472d3af323b4f04d49a57d44c38b59a",
    ),
    "la_circse": _Source(
        f"{_UD}/UD_Latin-CIRCSE/285bb71c9071df7a416e29b8292bfaa32f62de2a",
        "81ea247fbf7121844e487ec50600dcb20d2168f329f77f9c23ac970c61d23639",
        "dd4898786f07c10aa5d4f517ec8f9325e42337b95011672eaf337ff66b9b45d8",
        "98b1ea612e20c5ff74c3c1aee44863833d6d378a055c0a53d5183f17a455629a",
    ),
}


@dataclass(frozen=True, repr=False)
class Treebank:
    """Parsed sentences: `train` to learn from, `dev` to tune on and `test` to report on.

    >>> mine = [lk.parsing.Sentence(["Go"], ["VERB"], [0], ["root"])]
    >>> lk.parsing.Treebank(train=mine, dev=mine)
    Treebank(1 train, 1 dev, 0 test sentences)
    """

    train: list[Sentence]
    dev: list[Sentence] = field(default_factory=list)
    test: list[Sentence] = field(default_factory=list)

    def __repr__(self) -> str:
        sizes = f"{len(self.train)} train, {len(self.dev)} dev, {len(self.test)} test"
        return f"Treebank({sizes} sentences)"


def treebank(name: str | None = None) -> Treebank:
    """Sentences with dependency trees, as `.train`, `.dev` and `.test`.

    Without a name it is a small generated treebank, in which "with" phrases attach to a verb or
    to a noun. These are from Universal Dependencies, under CC BY-SA 4.0, and are downloaded once,
    or read from `$LABKIT_DATA/ud/<name>`:

    - "en_ewt": English web text, 12,544 training sentences. By Silveira, Dozat, de Marneffe,
      Bowman, Connor, Bauer, Manning and others, Stanford University.
    - "en_atis": 4,274 short questions about flights. By Kuzgun, Cesur and Yıldız.
    - "la_circse": 762 Latin sentences, most with crossing arcs. By Iurescia, Gamba, Cecchini,
      Mambrini, Moretti, Passarotti and Ruffolo.

    >>> lk.datasets.treebank()
    Treebank(600 train, 150 dev, 150 test sentences)
    """
    if name is None:
        sentences = generate(900, seed=0)
        return Treebank(sentences[:600], sentences[600:750], sentences[750:])
    if name not in _SOURCES:
        raise ValueError(
            f"There is no treebank named {name!r}. Choose from {', '.join(_SOURCES)}, give no name "
            "for the generated one, or read your own files with lk.parsing.read_conllu."
        )
    url, *checksums = _SOURCES[name]
    files = [f"{name}-ud-{part}.conllu" for part in ("train", "dev", "test")]
    return Treebank(*map(read_conllu, fetch(f"ud/{name}", url, dict(zip(files, checksums)))))
