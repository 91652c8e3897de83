"""Beam search over any transition system, for a whole batch at once."""

from __future__ import annotations

from numbers import Integral

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from labkit.apps.parsing.beam import NO_ACTION, Beam, Nodes, Segments, Task


def beam_search(
    task: Task,
    width: int,
    *,
    gold: ArrayLike | None = None,
    restart: bool = True,
    max_steps: int | None = None,
    local: bool = False,
) -> Beam:
    """Extend every path by every legal action, keep the best `width`, and repeat.

    A path scores the sum of its actions' raw scores; with `local=True`, of their
    log-probabilities among the legal actions, which is how a locally trained model is decoded.

    `gold` holds each sentence's right actions, padded with -100, and makes this a search for
    training. Gold loses ties. Where it would drop out, it takes the place of the worst survivor
    and the segment ends: an early update. A segment also ends when all its paths are finished, or
    after `max_steps`. The beam then starts again from the gold state, unless `restart` is false.

    >>> system = lk.parsing.LeftToRight(tags=3)
    >>> scores = torch.tensor([0.0, 1.0, 2.0])
    >>> task = lk.parsing.Task(system, system.start([3]), lambda f, s: scores.expand(len(f), 3))
    >>> beam = lk.parsing.beam_search(task, 2, gold=[[2, 0, 2]])
    >>> beam.alive_steps, beam.segments.end, beam.segments.fell
    (array([1]), array([2, 3]), array([ True, False]))
    """
    check_search(width, max_steps, training=gold is not None)
    if gold is None and max_steps is not None:
        raise ValueError("max_steps cuts training into segments, so it needs gold=. Leave it out.")
    if gold is not None and local:
        raise ValueError("Training sums raw scores, so gold= and local=True do not go together.")
    if len(task.start) == 0:
        raise ValueError("There is nothing to search: the task has no start state.")
    search = _Search(task, width, None if gold is None else _padded(gold, len(task.start)), local)
    with torch.no_grad():
        while len(search.sentences):
            fell = search.extend()
            search.end_segments(fell, restart, max_steps)
    return search.result()


def check_search(width: int, max_steps: int | None, *, training: bool) -> None:
    """Refuse a width or a segment length that cannot work."""
    if isinstance(width, bool) or not isinstance(width, Integral) or width < 1:
        raise ValueError(f"The beam's width must be a whole number of 1 or more, not {width!r}.")
    if training and width < 2:
        raise ValueError(
            "A beam of width 1 learns nothing: it holds the gold path alone, so the loss is "
            "always 0. Use a width of 2 or more, or train locally."
        )
    if max_steps is not None and (not isinstance(max_steps, Integral) or max_steps < 1):
        raise ValueError(f"max_steps must be None or a whole number from 1, not {max_steps!r}.")


def gold_scores(task: Task, gold: ArrayLike) -> Tensor:
    """Action scores along the gold paths, [sentences, steps, actions], for local training.

    Illegal actions score so low that a softmax gives them nothing. Padding scores 0.

    >>> system = lk.parsing.LeftToRight(tags=3)
    >>> task = lk.parsing.Task(system, system.start([2]), lambda f, s: torch.ones(len(f), 3))
    >>> lk.parsing.gold_scores(task, [[2, 0]]).shape
    torch.Size([1, 2, 3])
    """
    actions = _padded(gold, len(task.start))
    sentences, states = np.arange(len(actions)), task.start
    visited = []
    for step in range(actions.shape[1] + 1):
        legal = task.system.legal(states)
        action = _gold_actions(actions, sentences, step, legal)
        going = np.flatnonzero(action != NO_ACTION)
        if not len(going):
            break
        sentences, states = sentences[going], states.take(going, axis=0)
        features = task.system.features(states).copy()  # it may be a view, and `apply` is in place
        visited.append((sentences, np.full(len(going), step), features, legal[going]))
        states = task.system.apply(states, action[going])
    sentence, steps, features, legal = map(np.concatenate, zip(*visited))
    scores = task.score(features, sentence)
    scores = scores.masked_fill(torch.from_numpy(~legal).to(scores.device), -1e4)
    padded = scores.new_zeros(*actions.shape, scores.shape[1])
    return padded.index_put_((torch.from_numpy(sentence), torch.from_numpy(steps)), scores)


class _Search:
    """The sentences still being searched, each with the same number of slots."""

    def __init__(self, task: Task, width: int, gold: np.ndarray | None, local: bool) -> None:
        self.task, self.width, self.gold, self.local = task, width, gold, local
        count = len(task.start)
        self.step = 0
        self.sentences = np.arange(count)
        self.states = task.start  # [sentences * slots]
        self.legal = task.system.legal(task.start)  # [sentences * slots, actions]
        self.scores = np.zeros((count, 1))  # [sentences, slots]; -inf in an empty slot

        self.final_states = task.start.copy()
        self.alive_steps = np.zeros(count, dtype=np.int64)
        self.has_fallen = np.zeros(count, dtype=bool)
        self.segment_start = np.zeros(count, dtype=np.int64)
        self.segment_number = np.zeros(count, dtype=np.int64)
        self.nodes: list[Nodes] = []
        self.node_features: list[np.ndarray] = []
        self.node_count = 0
        self.segments: list[Segments] = []
        self.record(np.full(count, -1), np.full(count, NO_ACTION))

    def extend(self) -> np.ndarray:
        """Take one step in every sentence, and say where gold fell."""
        count, slots = self.scores.shape
        candidates = self.candidates()  # [sentences, slots * choices]
        choices = candidates.shape[1] // slots
        carry_over = choices - 1
        fell = np.zeros(count, dtype=bool)
        if self.gold is None:
            scores, chosen = _best(candidates, self.width)
        else:
            # Whether gold survives or replaces the worst survivor, the beam is the same: gold and
            # its best width - 1 rivals. So gold keeps slot 0, and has fallen if `width` rivals
            # score as much.
            rows = np.arange(count)
            action = _gold_actions(self.gold, self.sentences, self.step, self.legal[::slots])
            gold_choice = np.where(action == NO_ACTION, carry_over, action)
            gold_score = candidates[rows, gold_choice]
            candidates[rows, gold_choice] = -np.inf
            rival_scores, rivals = _best(candidates, self.width)
            if rivals.shape[1] == self.width:
                fell = rival_scores[:, -1] >= gold_score
            scores = np.column_stack([gold_score, rival_scores[:, : self.width - 1]])
            chosen = np.column_stack([gold_choice, rivals[:, : self.width - 1]])
            self.has_fallen[self.sentences] |= fell
            self.alive_steps[self.sentences] += ~self.has_fallen[self.sentences] & (action >= 0)

        chosen = np.where(scores > -np.inf, chosen, chosen[:, :1])  # empty slots copy slot 0
        parent = (chosen // choices + slots * np.arange(count)[:, None]).ravel()
        action = (chosen % choices).ravel()
        moved = action != carry_over
        self.states = self.states.take(parent, axis=0)
        if moved.all():
            self.states = self.task.system.apply(self.states, action)
        elif moved.any():
            self.states[moved] = self.task.system.apply(self.states[moved], action[moved])
        self.legal = self.task.system.legal(self.states)
        self.scores = scores
        self.step += 1
        self.record(self.node_ids[parent], np.where(moved, action, NO_ACTION))
        return fell

    def candidates(self) -> np.ndarray:
        """The score of every extension. A last, extra choice carries a finished path over."""
        count, slots = self.scores.shape
        raw = self.task.score(self.features, self.sentences.repeat(slots))
        if raw.shape != self.legal.shape:
            raise ValueError(
                f"The task's score gave the shape {tuple(raw.shape)}, where one score for each "
                f"state and action is {self.legal.shape}."
            )
        if self.local:
            illegal = torch.from_numpy(~self.legal).to(raw.device)
            raw = raw.masked_fill(illegal, torch.finfo(raw.dtype).min).log_softmax(1)
        candidates = np.empty((count * slots, raw.shape[1] + 1))
        extended = candidates[:, :-1]
        extended[:] = raw.cpu().double().numpy()
        if not np.isfinite(extended).all():
            if self.gold is None and not np.isfinite(extended[self.legal]).all():
                raise FloatingPointError(
                    f"An action's score is not finite at step {self.step} of the search. The "
                    "model has diverged: go back to earlier weights, and lower the learning rate."
                )
            # In training the scores come back through the loss, where a lab reports them.
            np.nan_to_num(extended, copy=False, posinf=0, neginf=0)
        extended[~self.legal] = -np.inf
        candidates[:, -1] = np.where(self.legal.any(1), -np.inf, 0)
        candidates += self.scores.reshape(-1, 1)
        return candidates.reshape(count, -1)

    def record(self, parent: np.ndarray, action: np.ndarray) -> None:
        """Make a node of every slot."""
        size, slots = self.scores.size, self.scores.shape[1]
        self.features = self.task.system.features(self.states)
        self.node_ids = np.arange(self.node_count, self.node_count + size)
        self.node_count += size
        self.node_features.append(self.features)
        step, slot = np.full(size, self.step), np.arange(size) % slots
        sentence = self.sentences.repeat(slots)
        self.nodes.append(Nodes(sentence, step, slot, parent, action, self.scores.flatten()))

    def end_segments(self, fell: np.ndarray, restart: bool, max_steps: int | None) -> None:
        """Close the segments that are over; restart those sentences, or drop them."""
        count, slots = self.scores.shape
        filled = self.scores > -np.inf
        unfinished = self.legal.any(1).reshape(count, slots) & filled
        ended = fell | ~unfinished.any(1)
        if max_steps is not None:
            ended |= self.step - self.segment_start[self.sentences] >= max_steps
        if not ended.any():
            return
        sentence = self.sentences[ended]
        paths = np.where(filled, self.node_ids.reshape(count, slots), -1)[ended]
        number, start = self.segment_number[sentence], self.segment_start[sentence]
        end = np.full(len(sentence), self.step)
        self.segments.append(Segments(sentence, number, start, end, fell[ended], paths))
        self.segment_number[sentence] += 1
        self.segment_start[sentence] = self.step
        self.scores[ended, 0], self.scores[ended, 1:] = 0, -np.inf

        done = ended & ~unfinished[:, 0] if restart else ended
        if done.any():
            if self.gold is not None:  # refuses actions beyond the end
                legal = self.legal[::slots][done]
                _gold_actions(self.gold, self.sentences[done], self.step, legal)
            self.final_states[self.sentences[done]] = self.states[::slots][done]
            rows = np.flatnonzero((~done).repeat(slots))
            self.sentences, self.scores = self.sentences[~done], self.scores[~done]
            self.states, self.legal = self.states.take(rows, axis=0), self.legal[rows]
            self.features, self.node_ids = self.features[rows], self.node_ids[rows]

    def result(self) -> Beam:
        slots = max(part.paths.shape[1] for part in self.segments)
        parts = [part._replace(paths=_widened(part.paths, slots)) for part in self.segments]
        return Beam(
            self.task,
            Nodes(*map(np.concatenate, zip(*self.nodes))),
            Segments(*map(np.concatenate, zip(*parts))),
            self.final_states,
            self.alive_steps,
            np.concatenate(self.node_features),
        )


def _best(candidates: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's highest values and their places, without columns that are empty in every row."""
    values, places = torch.from_numpy(candidates).topk(min(width, candidates.shape[1]))
    used = int((values.numpy() > -np.inf).any(0).sum())
    return values.numpy()[:, :used], places.numpy()[:, :used]


def _widened(paths: np.ndarray, slots: int) -> np.ndarray:
    missing = slots - paths.shape[1]
    return np.pad(paths, ((0, 0), (0, missing)), constant_values=-1) if missing else paths


def _padded(gold: ArrayLike, sentences: int) -> np.ndarray:
    """Gold actions as one array [sentences, steps]; lists of unequal length are padded."""
    if isinstance(gold, list | tuple) and all(np.ndim(row) == 1 for row in gold):
        steps = max(map(len, gold), default=0)
        gold = [[*np.asarray(row).tolist(), *[NO_ACTION] * (steps - len(row))] for row in gold]
    actions = gold.cpu().numpy() if isinstance(gold, Tensor) else np.asarray(gold)
    if actions.ndim != 2 or len(actions) != sentences or actions.dtype.kind not in "iu":
        raise ValueError(
            f"gold must hold a row of whole-numbered actions for each of the {sentences} "
            f"sentences, but it is {actions.dtype} with the shape {actions.shape}."
        )
    return actions.astype(np.int64, copy=False)


def _gold_actions(
    gold: np.ndarray, sentences: np.ndarray, step: int, legal: np.ndarray
) -> np.ndarray:
    """The next gold action of each sentence, checked against what its gold state allows."""
    actions = gold[sentences, step] if step < gold.shape[1] else np.full(len(legal), NO_ACTION)
    allowed = (legal & (np.arange(legal.shape[1]) == actions[:, None])).any(1)
    for row in np.flatnonzero(~allowed):
        whose = f"The gold actions of sentence {sentences[row]}"
        if not legal[row].any():
            if actions[row] != NO_ACTION:
                raise ValueError(f"{whose} go on after {step} steps, when its state is finished.")
        elif actions[row] == NO_ACTION:
            raise ValueError(f"{whose} stop after {step} steps, before its state is finished.")
        else:
            raise ValueError(
                f"The gold action {actions[row]} is not legal at step {step} of sentence "
                f"{sentences[row]}; the legal ones are {np.flatnonzero(legal[row]).tolist()}."
            )
    return actions
