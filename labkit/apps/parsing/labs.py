"""Labs that train a parser or a tagger. Each is an ordinary `lk.Lab`, made of public parts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, cast

import torch
from torch import Tensor
from torch.nn import functional

import labkit as lk
from labkit.apps.parsing.arc_standard import is_projective
from labkit.apps.parsing.beam import NO_ACTION
from labkit.apps.parsing.objectives import (
    ActionModel,
    GlobalObjective,
    LocalObjective,
    alive_steps,
    beam_loss,
)
from labkit.apps.parsing.parser import Parser
from labkit.apps.parsing.scores import arcs
from labkit.apps.parsing.tagger import Tagger
from labkit.apps.parsing.vocabulary import pad
from labkit.data.conllu import Sentence
from labkit.data.treebanks import Treebank

Crossing = Literal["lift", "skip"]


class SentenceData(lk.Data):
    """Sentences as a model's inputs and gold actions, a row each.

    Arc-standard actions cannot build crossing arcs. `non_projective` counts the trees that have
    some, and `crossing` says whether to "lift" their arcs or to "skip" them. `validation` keeps
    every sentence, and is scored against its true trees.

    >>> crossed = lk.parsing.Sentence(["a", "b", "c"], ["X"] * 3, [3, 0, 2])
    >>> sentences = [crossed, *lk.datasets.treebank().train]
    >>> lk.parsing.SentenceData(lk.parsing.Parser(sentences), sentences, crossing="skip")
    SentenceData(600 sentences, 1 non-projective left out, batches of 32)
    """

    def __init__(
        self,
        model: ActionModel,
        sentences: Sequence[Sentence],
        *,
        validation: Sequence[Sentence] = (),
        crossing: Crossing = "lift",
        batch_size: int = 32,
    ) -> None:
        if crossing not in ("lift", "skip"):
            raise ValueError(f"crossing must be 'lift' or 'skip', not {crossing!r}.")
        has_trees = isinstance(model, Parser)
        crossed = [has_trees and not is_projective([h for h, _ in arcs(s)]) for s in sentences]
        self.crossing, self.non_projective = crossing, sum(crossed)
        self._sentences = [s for s, bad in zip(sentences, crossed) if crossing == "lift" or not bad]
        if not self._sentences:
            raise ValueError(
                f"No sentence is left to use: {len(sentences)} came, and {sum(crossed)} of them "
                "were skipped as non-projective."
            )
        actions = torch.from_numpy(pad([model.gold(s) for s in self._sentences], NO_ACTION))
        inputs = {name: value.cpu() for name, value in model.encode(self._sentences).items()}
        held_out = SentenceData(model, validation, batch_size=64) if len(validation) else None
        super().__init__(
            inputs | {"actions": actions}, actions, batch_size=batch_size, validation=held_out
        )

    @property
    def sentences(self) -> list[Sentence]:
        """The sentence of each row."""
        assert self.rows is not None
        return [self._sentences[row] for row in self.rows.tolist()]

    def __repr__(self) -> str:
        facts = [f"{len(self)} sentences"]
        if self.non_projective:
            fate = "lifted" if self.crossing == "lift" else "left out"
            facts.append(f"{self.non_projective} non-projective {fate}")
        facts.append(f"batches of {self.batch_size}")
        if self.validation is not None:
            facts.append(f"{len(self.validation)} more for validation")
        return f"SentenceData({', '.join(facts)})"


def local_lab(
    model: ActionModel,
    treebank: Treebank,
    *,
    batch_size: int = 32,
    crossing: Crossing = "lift",
    **settings: Any,
) -> lk.Lab:
    """A lab that teaches a `Parser` or a `Tagger` each gold action, with a softmax per step.

    `loss` is the cross-entropy of an action, and `sentence_loss` its sum over a sentence.
    Evaluation adds the scores of greedy decoding on `treebank.dev`, such as `uas` and `las`.
    `settings` go to `lk.Lab`, and replace the defaults: Adam, and for a parser also weight decay
    and averaging. Ten epochs suit English-EWT.

    >>> treebank = lk.datasets.treebank()
    >>> parser = lk.parsing.Parser(treebank.train, hidden=32, dropout=0.1)
    >>> lab = lk.parsing.local_lab(parser, treebank, updater=lk.Adam(0.01))
    >>> lab.fit(epochs=1, progress=False)
    >>> lab.evaluate()["uas"] > 0.8
    True
    """
    data = _data(model, treebank, batch_size, crossing)
    metrics = ["accuracy", lk.Term(sentence_loss), lk.ModelMetric(decoded)]
    defaults = _defaults(model, parser_lr=2e-3)
    defaults |= {"loss": "crossentropy", "metrics": metrics}
    return lk.Lab(LocalObjective(model), data, **(defaults | settings))


def global_lab(
    model: ActionModel,
    treebank: Treebank,
    *,
    width: int = 8,
    restart: bool = True,
    max_steps: int | None = None,
    batch_size: int = 32,
    crossing: Crossing = "lift",
    **settings: Any,
) -> lk.Lab:
    """A lab that teaches a `Parser` or a `Tagger` to score the gold path above a beam of rivals.

    `loss` is a sentence's global loss, and `alive_steps` counts the actions that gold survived.
    Evaluation adds the scores of decoding `treebank.dev` at this width, such as `uas` and `las`.
    `width`, `restart` and `max_steps` are as in `beam_search`, and `settings` as in `local_lab`.
    A parser should be trained locally first.

    >>> data = lk.parsing.label_bias()
    >>> lab = lk.parsing.global_lab(lk.parsing.Tagger(data.train), data)
    >>> lab.fit(epochs=60, progress=False)
    >>> lab.evaluate()["loss"] < 0.05
    True
    """
    objective = GlobalObjective(model, width=width, restart=restart, max_steps=max_steps)
    data = _data(model, treebank, batch_size, crossing)
    metrics = [lk.Term(alive_steps), lk.ModelMetric(decoded)]
    defaults = _defaults(model, parser_lr=5e-4)
    defaults |= {"loss": {"beam": lk.Term(beam_loss)}, "metrics": metrics}
    return lk.Lab(objective, data, **(defaults | settings))


def syntaxnet(lr: float = 0.1) -> dict[str, Any]:
    """SyntaxNet's settings, for `local_lab` and then `global_lab`. Add `train_only` at will.

    Clipping is not in the original recipe. The global loss adds up a whole sentence, and
    without clipping this rate makes it diverge within a few steps.

    >>> treebank = lk.datasets.treebank()
    >>> parser = lk.parsing.Parser(treebank.train, hidden=32)
    >>> lk.parsing.local_lab(parser, treebank, **lk.parsing.syntaxnet()).lr
    0.1
    """
    rate = lk.schedules.Exponential(lr, 0.96, every=4000, staircase=True)
    return {
        "updater": lk.SGD(rate, momentum=0.9),
        "regularization": lk.L2(1e-4, on="*.hidden.*"),  # not the embeddings, nor the last layer
        "average": lk.Average(0.9999),
        "check_every": 1,
        "clip": lk.Clip(norm=1.0),
    }


def trained(lab: lk.Lab) -> ActionModel:
    """A copy of a lab's parser or tagger with the averaged weights, which the lab evaluates.

    This is the one to save, to parse with, and to hand to `global_lab`.

    >>> treebank = lk.datasets.treebank()
    >>> lab = lk.parsing.local_lab(lk.parsing.Parser(treebank.train, hidden=32), treebank)
    >>> lab.fit(steps=5, progress=False)
    >>> lk.parsing.trained(lab).evaluate(treebank.dev, width=1)["uas"] == lab.evaluate()["uas"]
    True
    """
    wrapped_model(lab)
    return cast(ActionModel, lab.averaged_model().model)


def wrapped_model(lab: lk.Lab) -> ActionModel:
    """The parser or tagger that a lab trains."""
    objective = getattr(lab, "model", None)
    if not isinstance(objective, LocalObjective | GlobalObjective):
        raise TypeError("This needs a lab from lk.parsing.local_lab or lk.parsing.global_lab.")
    return objective.model


def sentence_loss(step: lk.Step) -> Tensor:
    """Each sentence's negative log-likelihood under a local model."""
    scores, actions = step.outputs["output"], step.targets["output"]
    taken = actions != NO_ACTION
    losses = functional.cross_entropy(scores[taken], actions[taken], reduction="none")
    return losses.new_zeros(taken.shape).masked_scatter(taken, losses).sum(1)


def decoded(objective: LocalObjective | GlobalObjective, data: lk.Data) -> dict[str, float]:
    """How well the model does alone, with no gold path to follow."""
    if not isinstance(data, SentenceData):
        raise TypeError("Evaluate on lk.parsing.SentenceData(parser, sentences).")
    return objective.model.evaluate(data.sentences, width=objective.width)


# The directions that `lk.EarlyStopping`, `lk.Checkpoint` and `lk.sweep` go by.
vars(decoded)["higher_is_better"] = True  # uas, las and tag_accuracy
vars(alive_steps)["higher_is_better"] = True
vars(sentence_loss)["higher_is_better"] = False


def _data(model: ActionModel, treebank: Treebank, batch_size: int, crossing: Crossing) -> lk.Data:
    if not all(hasattr(model, method) for method in ("encode", "gold", "task", "evaluate")):
        raise TypeError(f"Expected a Parser or a Tagger first, but got a {type(model).__name__}.")
    if not isinstance(treebank, Treebank):
        raise TypeError(
            f"Expected a Treebank, but got a {type(treebank).__name__}. Put lists of sentences "
            "in lk.parsing.Treebank(train, dev)."
        )
    return SentenceData(
        model, treebank.train, validation=treebank.dev, crossing=crossing, batch_size=batch_size
    )


def _defaults(model: ActionModel, parser_lr: float) -> dict[str, Any]:
    """The default settings: for a parser, those that did best on the dev set of English-EWT."""
    if isinstance(model, Tagger):
        return {"updater": lk.Adam(0.1)}
    return {
        "updater": lk.Adam(parser_lr, betas=(0.9, 0.99)),
        "regularization": lk.WeightDecay(0.05),
        "average": lk.Average(0.999),
    }
