"""The two ways to train a model of actions, each as a module that a lab can run.

Both wrap a module that has a `task(**inputs)` method, such as a `Parser` or a `Tagger`, and take
the gold actions as one more input.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

import labkit as lk
from labkit.apps.parsing.beam import Beam, global_loss
from labkit.apps.parsing.parser import Parser
from labkit.apps.parsing.search import beam_search, check_search, gold_scores
from labkit.apps.parsing.tagger import Tagger

ActionModel = Parser | Tagger


class LocalObjective(nn.Module):
    """Follows the gold actions, and returns action scores [sentences, steps, actions].

    Cross-entropy on those normalizes each step on its own.

    >>> sentences = lk.parsing.label_bias().train
    >>> tagger = lk.parsing.Tagger(sentences)
    >>> lk.parsing.LocalObjective(tagger)(**lk.parsing.SentenceData(tagger, sentences).x).shape
    torch.Size([2, 3, 5])
    """

    width = 1  # a local model is evaluated greedily

    def __init__(self, model: ActionModel) -> None:
        super().__init__()
        self.model = model
        self.training = model.training  # a lab trains a model that is wholly in eval mode

    def forward(self, actions: Tensor, **inputs: Tensor) -> Tensor:
        _note_training(self, is_global=False)
        return gold_scores(self.model.task(**inputs), actions)


class GlobalObjective(nn.Module):
    """Searches a beam, and returns path scores [sentences, segments, slots] with gold first.

    `global_loss` on those normalizes over whole paths. An empty slot holds -inf, and an unused
    segment holds gold alone, at no loss. The options are those of `beam_search`. Each sentence's
    `alive_steps` is kept in `step.activations`.

    >>> sentences = lk.parsing.label_bias().train
    >>> tagger = lk.parsing.Tagger(sentences)
    >>> objective = lk.parsing.GlobalObjective(tagger, width=125)
    >>> objective(**lk.parsing.SentenceData(tagger, sentences).x).shape
    torch.Size([2, 3, 125])
    """

    def __init__(
        self,
        model: ActionModel,
        *,
        width: int = 8,
        restart: bool = True,
        max_steps: int | None = None,
    ) -> None:
        super().__init__()
        check_search(width, max_steps, training=True)
        self.model = model
        self.training = model.training  # a lab trains a model that is wholly in eval mode
        self.width, self.restart, self.max_steps = width, restart, max_steps

    def extra_repr(self) -> str:
        return f"width={self.width}, restart={self.restart}, max_steps={self.max_steps}"

    def search(self, actions: Tensor, **inputs: Tensor) -> Beam:
        """The beam that `forward` scores."""
        task = self.model.task(**inputs)
        return beam_search(
            task, self.width, gold=actions, restart=self.restart, max_steps=self.max_steps
        )

    def forward(self, actions: Tensor, **inputs: Tensor) -> Tensor:
        _note_training(self, is_global=True)
        beam = self.search(actions, **inputs)
        scores = beam.path_scores()
        lk.keep("alive_steps", torch.from_numpy(beam.alive_steps).to(scores))
        # One shape for every batch, whatever its search found: a segment takes at least a step.
        padded = scores.new_full((len(scores), len(actions[0]), self.width), -torch.inf)
        padded[..., 0] = 0
        padded[:, : scores.shape[1], : scores.shape[2]] = scores
        return padded


def _note_training(objective: LocalObjective | GlobalObjective, is_global: bool) -> None:
    """Tell the model how to decode. Being a buffer, the flag is saved and rewound with it."""
    if objective.training and hasattr(objective.model, "is_global"):
        objective.model.is_global.fill_(is_global)


def beam_loss(step: lk.Step) -> Tensor:
    """Each sentence's global loss: its segments add up."""
    return global_loss(step.outputs["output"]).sum(1)


def alive_steps(step: lk.Step) -> Tensor:
    """For each sentence, the actions that gold took before it first fell off the beam."""
    return step.activations["alive_steps"]
