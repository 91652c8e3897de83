"""Structured prediction with beams: a dependency parser, and the tagger that shows label bias.

A parser learns one action at a time, then whole paths against a beam of rivals:

>>> treebank = lk.datasets.treebank()
>>> parser = lk.parsing.Parser(treebank.train, hidden=32, dropout=0.1)
>>> lab = lk.parsing.local_lab(parser, treebank, updater=lk.Adam(0.01))
>>> lab.fit(epochs=1, progress=False)
>>> lab = lk.parsing.global_lab(lk.parsing.trained(lab), treebank, width=8)
>>> lab.fit(steps=2, progress=False)
>>> lk.parsing.trained(lab).save("parser.safetensors")
>>> lk.parsing.Parser.load("parser.safetensors").evaluate(treebank.test)["uas"] > 0.8
True
"""

from labkit.data.conllu import Sentence, read_conllu, write_conllu
from labkit.data.treebanks import Treebank
from labkit.parsing.arc_standard import ArcStandard, is_projective, lift
from labkit.parsing.beam import Beam, Task, TransitionSystem, global_loss
from labkit.parsing.diagrams import tree_chart
from labkit.parsing.labs import SentenceData, global_lab, local_lab, syntaxnet, trained
from labkit.parsing.objectives import GlobalObjective, LocalObjective
from labkit.parsing.panels import lattice, survival, transition_slider, transitions, trees
from labkit.parsing.parser import Parser
from labkit.parsing.scores import attachment_scores
from labkit.parsing.search import beam_search, gold_scores
from labkit.parsing.tagger import LeftToRight, Tagger, label_bias

__all__ = [
    "ArcStandard",
    "Beam",
    "GlobalObjective",
    "LeftToRight",
    "LocalObjective",
    "Parser",
    "Sentence",
    "SentenceData",
    "Tagger",
    "Task",
    "TransitionSystem",
    "Treebank",
    "attachment_scores",
    "beam_search",
    "global_lab",
    "global_loss",
    "gold_scores",
    "is_projective",
    "label_bias",
    "lattice",
    "lift",
    "local_lab",
    "read_conllu",
    "survival",
    "syntaxnet",
    "trained",
    "transition_slider",
    "transitions",
    "tree_chart",
    "trees",
    "write_conllu",
]
