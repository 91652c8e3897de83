import itertools
import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from labkit.parsing import ArcStandard, is_projective, lift, read_conllu

SYSTEM = ArcStandard(["a", "b", "c"])


def crosses(heads):
    spans = [sorted(arc) for arc in enumerate(heads, 1)]
    return any(a < c < b < d for (a, b), (c, d) in itertools.permutations(spans, 2))


def run(system, length, actions):
    state = system.start([length])
    for action in actions:
        assert system.legal(state)[0, action]
        state = system.apply(state, np.array([action]))
    return state


@st.composite
def trees(draw):
    order = draw(st.permutations(range(1, draw(st.integers(1, 10)) + 1)))
    heads = {word: draw(st.sampled_from(order[:place] or [0])) for place, word in enumerate(order)}
    return [heads[word] for word in sorted(heads)]


def test_the_oracle_on_a_worked_tree():
    names = [SYSTEM.names[action] for action in SYSTEM.oracle([2, 0, 2], [0, 1, 2])]
    assert names == ["SHIFT", "SHIFT", "LEFT(a)", "SHIFT", "RIGHT(c)", "RIGHT(b)"]


def test_root_takes_one_child_and_takes_it_last():
    def legal(length, actions):
        return np.flatnonzero(SYSTEM.legal(run(SYSTEM, length, actions))[0]).tolist()

    assert legal(2, []) == legal(2, [0]) == [0]
    assert legal(2, [0, 0]) == [1, 2, 3, 4, 5, 6]
    assert legal(2, [0, 0, 1]) == [2, 4, 6]
    assert legal(2, [0, 0, 1, 2]) == []


@settings(deadline=None, derandomize=True)
@given(trees())
def test_lifting_moves_heads_up_until_nothing_crosses(heads):
    lifted = lift(heads)
    assert is_projective(heads) == (not crosses(heads)) == (lifted == heads)
    assert not crosses(lifted)
    for old, new in zip(heads, lifted):
        while old != new:
            assert old != 0
            old = heads[old - 1]
    state = run(SYSTEM, len(heads), SYSTEM.oracle(lifted))
    assert state["heads"][0, 1:-1].tolist() == lifted


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(1, 14), st.randoms(use_true_random=False))
def test_features_equal_those_read_off_plain_lists(length, random):
    state, stack, buffer, arcs = SYSTEM.start([length]), [0], list(range(1, length + 1)), {}

    def at(items, place):
        return items[place] if place < len(items) else -1

    def children(word):
        mine = sorted(child for child, (head, _) in arcs.items() if head == word)
        return [c for c in mine if c < word], [c for c in reversed(mine) if c > word]

    for _ in range(2 * length):
        legal = np.flatnonzero(SYSTEM.legal(state)[0]).tolist()
        action = 0 if 0 in legal and random.random() < 0.4 else random.choice(legal)
        state = SYSTEM.apply(state, np.array([action]))
        if action == 0:
            stack.append(buffer.pop(0))
        else:
            dependent = stack.pop(-2 if action % 2 else -1)
            arcs[dependent] = stack[-1], (action - 1) // 2
        top = [at(stack[::-1], place) for place in range(4)]
        near = [at(side, place) for word in top[:2] for side in children(word) for place in (0, 1)]
        far = [at(children(at(children(w)[s], 0))[s], 0) for w in top[:2] for s in (0, 1)]
        labels = [arcs[child][1] if child > 0 else -1 for child in near + far]
        ahead = [at(buffer, place) for place in range(4)]
        assert SYSTEM.features(state)[0].tolist() == ahead + top + near + far + labels
    assert not SYSTEM.legal(state).any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([3, 0, 2],), "crossing arcs"),
        (([2, 1],), "cycle"),
        (([0, 0],), "one root"),
        (([0, 3],), "out of the range"),
        (([0, 1], [0, 3]), "a label from 0 to 2"),
    ],
)
def test_the_oracle_refuses(arguments, message):
    with pytest.raises(ValueError, match=message):
        SYSTEM.oracle(*arguments)


@pytest.mark.parametrize("part", ["train", "dev", "test"])
@pytest.mark.parametrize("name", ["en_ewt", "en_atis", "la_circse"])
def test_the_oracle_rebuilds_every_projective_tree_of_a_real_treebank(name, part):
    path = Path(os.environ.get("LABKIT_DATA", ""), "ud", name, f"{name}-ud-{part}.conllu")
    if not path.is_file():
        pytest.skip("needs the treebanks in LABKIT_DATA")
    sentences = sorted(read_conllu(path), key=len)
    system = ArcStandard(sorted({label for sentence in sentences for label in sentence.labels}))
    for length, group in itertools.groupby(sentences, key=len):
        group = list(group)
        heads = [lift(s.heads) if crosses(s.heads) else list(s.heads) for s in group]
        labels = [[system.labels.index(label) for label in s.labels] for s in group]
        states = system.start([length] * len(group))
        for actions in np.array(list(map(system.oracle, heads, labels))).T:
            assert system.legal(states)[np.arange(len(group)), actions].all()
            states = system.apply(states, actions)
        assert states["heads"][:, 1:-1].tolist() == heads
        assert states["labels"][:, 1:-1].tolist() == labels
