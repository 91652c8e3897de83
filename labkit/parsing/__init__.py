"""Structured prediction with beams: a dependency parser, and the tagger that shows label bias."""

from labkit.data.conllu import Sentence, read_conllu, write_conllu
from labkit.data.treebanks import Treebank
from labkit.parsing.arc_standard import ArcStandard, is_projective, lift
from labkit.parsing.beam import Beam, Task, TransitionSystem, global_loss
from labkit.parsing.scores import attachment_scores
from labkit.parsing.search import beam_search, gold_scores
from labkit.parsing.tagger import LeftToRight, Tagger

__all__ = [
    "ArcStandard",
    "Beam",
    "LeftToRight",
    "Sentence",
    "Tagger",
    "Task",
    "TransitionSystem",
    "Treebank",
    "attachment_scores",
    "beam_search",
    "global_loss",
    "gold_scores",
    "is_projective",
    "lift",
    "read_conllu",
    "write_conllu",
]
