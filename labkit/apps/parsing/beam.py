"""What a beam search is given, what it finds, and the global loss on that.

The search itself runs without gradients. `Beam.path_scores` then scores the distinct states on
the surviving paths once more, with gradients: paths share most of their states, so this costs far
less than differentiating the search.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

NO_ACTION = -100  # pads a list of actions; it is the label that cross-entropy leaves out


class TransitionSystem(Protocol):
    """The rules of a task that is solved one action at a time.

    States are an array with one state per row (a structured array reads best). A state is
    finished when it has no legal action.

    >>> system = lk.parsing.LeftToRight(tags=2)
    >>> system.legal(system.start([1]))
    array([[ True,  True]])
    """

    def legal(self, states: np.ndarray) -> np.ndarray:
        """Which actions each state allows, as booleans [states, actions]."""

    def apply(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """The states after one action each. `states` is a copy, and may be changed in place."""

    def features(self, states: np.ndarray) -> np.ndarray:
        """What the model may see of each state, as an array [states, ...]."""


class Task(NamedTuple):
    """A batch to search: the rules, each sentence's first state, and the model.

    `score(features, sentences)` gives raw action scores [states, actions]; `sentences` says which
    row of the batch each state belongs to. Asked twice about a state, it must answer the same.

    >>> system = lk.parsing.LeftToRight(tags=2)
    >>> def score(features, sentences):
    ...     return torch.tensor([0.0, 1.0]).expand(len(features), 2)
    >>> task = lk.parsing.Task(system, system.start([3]), score)
    >>> lk.parsing.beam_search(task, 4).best_actions()
    array([[1, 1, 1]])
    """

    system: TransitionSystem
    start: np.ndarray
    score: Callable[[np.ndarray, np.ndarray], Tensor]


class Nodes(NamedTuple):
    """Every path that was ever in the beam, each as one action added to an earlier node."""

    sentence: np.ndarray
    step: np.ndarray  # actions since the sentence's start
    slot: np.ndarray  # place in the beam; with a gold path, slot 0 is gold
    parent: np.ndarray  # -1 at the sentence's start
    action: np.ndarray  # NO_ACTION at the start, and where a finished path carried over
    score: np.ndarray  # since the segment's start; -inf in an empty slot


class Segments(NamedTuple):
    """The stretches of search that each give one term of the loss, in order of their ends."""

    sentence: np.ndarray
    number: np.ndarray  # counts within the sentence
    start: np.ndarray  # in steps since the sentence's start
    end: np.ndarray
    fell: np.ndarray  # whether it ended because gold dropped out
    paths: np.ndarray  # [segments, slots]: the last node of each path, -1 in an empty slot


@dataclass(frozen=True, repr=False, eq=False)
class Beam:
    """What `beam_search` found.

    `states` holds the state in each sentence's slot 0 at the end: the best one, when decoding.
    `alive_steps` counts the actions that gold took before it first fell; it is 0 when decoding.

    >>> system = lk.parsing.LeftToRight(tags=3)
    >>> scores = torch.tensor([0.0, 1.0, 2.0])
    >>> task = lk.parsing.Task(system, system.start([1]), lambda f, s: scores.expand(len(f), 3))
    >>> beam = lk.parsing.beam_search(task, 3, gold=[[0]])
    >>> beam.path_scores(), beam.alive_steps
    (tensor([[[0., 2., 1.]]]), array([1]))
    """

    task: Task
    nodes: Nodes
    segments: Segments
    states: np.ndarray
    alive_steps: np.ndarray
    _features: np.ndarray  # of each node's state

    def __repr__(self) -> str:
        return f"Beam({len(self.states)} sentences, {len(self.segments.end)} segments)"

    def path_scores(self) -> Tensor:
        """Scores with gradients, [sentences, segments, slots], gold first.

        An empty slot holds -inf. A sentence with fewer segments is padded with gold alone.
        """
        segments = self.segments
        segment, slot = np.nonzero(segments.paths >= 0)
        path, node = self._walk_back(segment, slot)
        distinct, state = np.unique(self.nodes.parent[node], return_inverse=True)
        scores = self.task.score(self._features[distinct], self.nodes.sentence[distinct])
        taken = scores[torch.from_numpy(state), torch.from_numpy(self.nodes.action[node])]
        # Half precision would lose a path's last actions in the sum of its first.
        taken = taken.to(torch.promote_types(taken.dtype, torch.float32))
        totals = taken.new_zeros(len(slot)).index_add(
            0, torch.from_numpy(path).to(taken.device), taken
        )
        shape = (len(self.states), int(segments.number.max()) + 1, segments.paths.shape[1])
        padded = totals.new_full(shape, -torch.inf)
        padded[..., 0] = 0
        place = (segments.sentence[segment], segments.number[segment], slot)
        return padded.index_put(tuple(map(torch.from_numpy, place)), totals)

    def best_actions(self) -> np.ndarray:
        """The actions of each sentence's path in slot 0, [sentences, steps], padded with -100."""
        every = np.arange(len(self.segments.end))
        _, node = self._walk_back(every, np.zeros_like(every))
        step = self.nodes.step[node]
        actions = np.full((len(self.states), step.max(initial=0)), NO_ACTION)
        actions[self.nodes.sentence[node], step - 1] = self.nodes.action[node]
        return actions

    def _walk_back(self, segment: np.ndarray, slot: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """One (path, node) pair for each action on the chosen paths, within their segments."""
        path = np.arange(len(segment))
        node = self.segments.paths[segment, slot]
        lengths = (self.segments.end - self.segments.start)[segment]
        paths, nodes = [], []
        for walked in range(1, lengths.max() + 1):
            paths.append(path)
            nodes.append(node)
            longer = lengths[path] > walked
            path, node = path[longer], self.nodes.parent[node[longer]]
        path, node = np.concatenate(paths), np.concatenate(nodes)
        acted = self.nodes.action[node] != NO_ACTION
        return path[acted], node[acted]


def global_loss(path_scores: Tensor) -> Tensor:
    """logsumexp(path scores) - gold score, over the last axis, where gold comes first.

    >>> round(lk.parsing.global_loss(torch.tensor([0.0, 1.0, 2.0])).item(), 4)
    2.4076
    """
    return -path_scores.log_softmax(-1)[..., 0]
