"""The batched search against a slow one that keeps a tuple per path."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from labkit.parsing import (
    ArcStandard,
    LeftToRight,
    Task,
    beam_search,
    global_loss,
    gold_scores,
)


class Climb:
    """Climb to a height by steps of 1, 2 or 3: paths differ in length, and a state is its path."""

    def legal(self, states):
        return states[:, :1] >= np.arange(1, 4)

    def apply(self, states, actions):
        return np.column_stack([states[:, 0] - actions - 1, 4 * states[:, 1] + actions + 1])

    def features(self, states):
        return states[:, 1] % 101


def climbing(heights, table):
    start = np.array([[height, 0] for height in heights])
    return Task(Climb(), start, lambda features, sentences: table[sentences, features])


def slow_search(task, sentence, width, gold=None, restart=True, max_steps=None):
    """Each segment's path scores with gold first, the alive steps, and the best last path."""
    system = task.system

    def extensions(actions, state, score):
        legal = np.flatnonzero(system.legal(state)[0])
        if not len(legal):
            return [(actions, state, score)]
        scores = task.score(system.features(state), np.array([sentence]))[0]
        return [
            ((*actions, a), system.apply(state.copy(), np.array([a])), score + scores[a])
            for a in legal.tolist()
        ]

    def is_gold(path):
        return gold is not None and path[0] == tuple(gold[: len(path[0])])

    beam = [((), task.start[[sentence]], torch.zeros((), dtype=torch.float64))]
    segments, steps, alive, has_fallen = [], 0, 0, False
    while True:
        paths = [longer for path in beam for longer in extensions(*path)]
        paths.sort(key=lambda path: (-path[2].item(), is_gold(path)))
        beam, steps = paths[:width], steps + 1
        finished = not any(system.legal(state).any() for _, state, _ in beam)
        if gold is None:
            if finished:
                return list(beam[0][0])
            continue
        right = next(filter(is_gold, paths))
        fell = not any(map(is_gold, beam))
        has_fallen |= fell
        alive = alive if has_fallen else len(right[0])
        rivals = [path for path in beam if not is_gold(path)][: width - 1]
        if fell or finished or steps == max_steps:
            segments.append(torch.stack([score for _, _, score in [right, *rivals]]))
            if not restart or len(right[0]) == len(gold):
                return segments, alive
            beam, steps = [(*right[:2], torch.zeros((), dtype=torch.float64))], 0


def random_table(seed, *shape):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(*shape, generator=generator, dtype=torch.float64).requires_grad_()


def constant(lengths, scores):
    system = LeftToRight(len(scores))
    return Task(system, system.start(lengths), lambda f, s: scores.expand(len(f), -1))


def assert_same_loss_and_gradient(found, expected, table):
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), table) for x in (found, expected)))


def test_worked_loss_and_gradient():
    scores = torch.tensor([0.0, 1.0, 2.0], requires_grad=True)
    loss = global_loss(beam_search(constant([1], scores), 3, gold=[[0]]).path_scores()).sum()
    loss.backward()
    assert loss.item() == pytest.approx(2.407606)
    assert scores.grad.tolist() == pytest.approx([-0.909969, 0.244728, 0.665241], abs=1e-6)


def test_a_wide_beam_equals_enumeration():
    system, table = ArcStandard(["a", "b"]), random_table(0, 32, 7, 5)
    gold = [system.oracle(heads) for heads in ([2, 0, 2], [0], [2, 3, 0, 3])]

    def score(features, sentences):
        return table[np.arange(32), features].sum(1).tanh() * torch.tensor(sentences + 1)[:, None]

    def every_path(state, sentence):
        legal = np.flatnonzero(system.legal(state)[0]).tolist()
        if not legal:
            return {(): 0}
        scores = score(system.features(state), np.array([sentence]))[0]
        return {
            (a, *rest): scores[a] + total
            for a in legal
            for rest, total in every_path(
                system.apply(state.copy(), np.array([a])), sentence
            ).items()
        }

    task = Task(system, system.start([3, 1, 4]), score)
    paths = [every_path(task.start[[row]], row) for row in range(3)]
    assert [len(each) for each in paths] == [2 * 4 * 8, 2, 5 * 8 * 16]  # Catalan x sides x labels
    expected = [
        torch.stack(list(each.values())).logsumexp(0) - each[tuple(actions)]
        for each, actions in zip(paths, gold)
    ]
    beam = beam_search(task, 10**6, gold=gold)
    assert_same_loss_and_gradient(
        global_loss(beam.path_scores()).sum(1), torch.stack(expected), table
    )
    assert beam.alive_steps.tolist() == [6, 2, 8]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    gold=st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=5), min_size=1, max_size=4),
    width=st.integers(2, 6),
    restart=st.booleans(),
    max_steps=st.none() | st.integers(1, 4),
    seed=st.integers(0, 1000),
)
def test_training_search_equals_the_slow_one(gold, width, restart, max_steps, seed):
    table = random_table(seed, len(gold), 101, 3)
    task = climbing([sum(actions) + len(actions) for actions in gold], table)
    beam = beam_search(task, width, gold=gold, restart=restart, max_steps=max_steps)
    slow = [
        slow_search(task, row, width, gold[row], restart, max_steps) for row in range(len(gold))
    ]
    expected = [sum(scores.logsumexp(0) - scores[0] for scores in found) for found, _ in slow]
    assert_same_loss_and_gradient(
        global_loss(beam.path_scores()).sum(1), torch.stack(expected), table
    )
    assert beam.alive_steps.tolist() == [alive for _, alive in slow]
    assert np.bincount(beam.segments.sentence).tolist() == [len(found) for found, _ in slow]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.integers(1, 6), st.integers(0, 99))
def test_decoding_equals_the_slow_one(heights, width, seed):
    task = climbing(heights, random_table(seed, len(heights), 101, 3))
    found = beam_search(task, width).best_actions()
    for row, actions in enumerate(found):
        assert actions[actions >= 0].tolist() == slow_search(task, row, width)


def test_local_decoding_adds_log_probabilities_of_legal_actions():
    table = random_table(1, 6, 101, 3) * 3
    task = climbing([7] * 6, table)
    best = beam_search(task, 100, local=True).best_actions()
    assert not np.array_equal(best, beam_search(task, 100).best_actions())

    def paths(height):
        return [[a, *rest] for a in range(min(3, height)) for rest in paths(height - a - 1)] or [[]]

    for row in range(6):
        every = paths(7)
        alone = climbing([7] * len(every), table[[row] * len(every)])
        logs = gold_scores(alone, every).log_softmax(-1)
        totals = [sum(logs[k, t, a] for t, a in enumerate(p)).item() for k, p in enumerate(every)]
        assert best[row][best[row] >= 0].tolist() == every[np.argmax(totals)]


@pytest.mark.parametrize("action", [0, 1, 2])
def test_gold_loses_ties(action):
    beam = beam_search(constant([2], torch.zeros(3)), 2, gold=[[action, action]])
    assert beam.alive_steps.tolist() == [0]
    assert beam.segments.fell.tolist() == [True, True]
    assert global_loss(beam.path_scores()).sum().item() == pytest.approx(2 * math.log(2))


def test_gold_scores_rule_out_illegal_actions():
    table = random_table(0, 1, 101, 3)
    probabilities = gold_scores(climbing([3], table), [[0, 1]]).softmax(-1)[0]
    torch.testing.assert_close(probabilities[0], table[0, 0].softmax(0))
    torch.testing.assert_close(probabilities[1, :2], table[0, 1, :2].softmax(0))


@pytest.mark.parametrize(
    ("width", "options", "message"),
    [
        (1, {"gold": [[0, 0]]}, "learns nothing"),
        (0, {}, "1 or more"),
        (2.0, {}, "whole number"),
        (2, {"gold": [[0, 0]], "max_steps": 0}, "max_steps"),
        (2, {"max_steps": 3}, "needs gold"),
        (2, {"gold": [[0, 0]], "local": True}, "raw scores"),
        (2, {"gold": [[0, 5]]}, "action 5 is not legal at step 1 of sentence 0"),
        (2, {"gold": [[0]]}, "stop after 1 steps"),
        (2, {"gold": [[0, 0, 0]]}, "go on after 2 steps"),
        (2, {"gold": [0, 0]}, "a row of"),
    ],
)
def test_bad_searches_are_refused(width, options, message):
    with pytest.raises(ValueError, match=message):
        beam_search(constant([2], torch.zeros(2)), width, **options)


@pytest.mark.parametrize(
    ("gold", "message"),
    [([[0]], "stop after 1"), ([[0, 0, 0]], "go on after 2"), ([[-1, 0]], "-1")],
)
def test_gold_scores_refuse_a_wrong_path(gold, message):
    with pytest.raises(ValueError, match=message):
        gold_scores(constant([2], torch.zeros(2)), gold)


def test_a_diverged_model_reaches_the_loss_and_cannot_decode():
    task = constant([2], torch.tensor([0.0, math.nan]))
    assert global_loss(beam_search(task, 2, gold=[[0, 0]]).path_scores()).sum().isnan()
    with pytest.raises(FloatingPointError, match="diverged"):
        beam_search(task, 2)
