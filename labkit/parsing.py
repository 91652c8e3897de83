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

from labkit.apps.parsing.arc_standard import ArcStandard, is_projective, lift
from labkit.apps.parsing.beam import Beam, Task, TransitionSystem, global_loss
from labkit.apps.parsing.diagrams import tree_chart
from labkit.apps.parsing.labs import SentenceData, global_lab, local_lab, syntaxnet, trained
from labkit.apps.parsing.objectives import GlobalObjective, LocalObjective
from labkit.apps.parsing.panels import lattice, survival, transition_slider, transitions, trees
from labkit.apps.parsing.parser import Parser
from labkit.apps.parsing.scores import attachment_scores
from labkit.apps.parsing.search import beam_search, gold_scores
from labkit.apps.parsing.tagger import LeftToRight, Tagger, label_bias
from labkit.data.conllu import Sentence, read_conllu, write_conllu
from labkit.data.treebanks import Treebank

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
