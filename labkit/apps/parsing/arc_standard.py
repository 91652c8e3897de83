"""The arc-standard transition system, its oracle, and the lifting of crossing arcs."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from labkit.data.conllu import check_tree

SHIFT = 0
POSITIONS = 20  # the words that a state's features point at
CHILDREN = 12  # the last of those, whose arc labels are features too

# Words count from 1, and ROOT is 0. "No word" is -1, which indexes a spare last column that
# stays -1: so the child of no word is no word, without a branch.
NO_WORD = -1


class ArcStandard:
    """Build a dependency tree with a stack and a buffer, in two actions a word.

    Action 0, SHIFT, moves the next word to the stack. Action 1 + 2k, LEFT(label k), makes the top
    word the head of the second, and action 2 + 2k, RIGHT(label k), the reverse; the dependent
    leaves the stack. ROOT lies at the bottom and takes one child, last.

    >>> system = lk.parsing.ArcStandard(["dep"])
    >>> [system.names[action] for action in system.oracle([2, 0, 2])]
    ['SHIFT', 'SHIFT', 'LEFT(dep)', 'SHIFT', 'RIGHT(dep)', 'RIGHT(dep)']
    """

    def __init__(self, labels: Sequence[str]) -> None:
        if isinstance(labels, str) or not len(labels):
            raise ValueError(f"labels must be a list such as ['nsubj', 'obj'], not {labels!r}.")
        self.labels = tuple(labels)
        arcs = [f"{side}({label})" for label in self.labels for side in ("LEFT", "RIGHT")]
        self.names = ("SHIFT", *arcs)

    def __repr__(self) -> str:
        return f"ArcStandard({len(self.labels)} labels)"

    def start(self, lengths: ArrayLike) -> np.ndarray:
        """The first state for sentences of these lengths: ROOT alone on the stack."""
        lengths = np.asarray(lengths)
        columns = int(lengths.max()) + 2
        layout = [
            ("length", np.int32),
            ("next", np.int32),  # the first word of the buffer
            ("top", np.int32),  # the top word of the stack
            ("below", np.int32, columns),  # for a word on the stack, the one under it
            ("heads", np.int32, columns),
            ("labels", np.int32, columns),
            ("children", np.int32, (columns, 2, 2)),  # [word, left or right, outermost or second]
        ]
        states = np.full(len(lengths), NO_WORD, dtype=layout)
        states["length"], states["next"], states["top"] = lengths, 1, 0
        return states

    def legal(self, states: np.ndarray) -> np.ndarray:
        """Which actions each state allows, [states, actions]."""
        second = states["below"][np.arange(len(states)), states["top"]]
        can_shift = states["next"] <= states["length"]
        legal = np.empty((len(states), len(self.names)), dtype=bool)
        legal[:, SHIFT] = can_shift
        legal[:, 1::2] = (second > 0)[:, None]
        legal[:, 2::2] = ((second > 0) | ((second == 0) & ~can_shift))[:, None]
        return legal

    def apply(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Take one action in each state, in place."""
        top, below, children = states["top"], states["below"], states["children"]

        rows = np.flatnonzero(actions == SHIFT)
        word = states["next"][rows]
        below[rows, word] = top[rows]
        top[rows] = word
        states["next"][rows] = word + 1

        rows = np.flatnonzero(actions != SHIFT)
        label, side = np.divmod(actions[rows] - 1, 2)  # side 0 is LEFT
        first = top[rows]
        second = below[rows, first]
        head, dependent = np.where(side, second, first), np.where(side, first, second)
        states["heads"][rows, dependent] = head
        states["labels"][rows, dependent] = label
        # Children are attached from the inside out, so the newest is the outermost.
        children[rows, head, side, 1] = children[rows, head, side, 0]
        children[rows, head, side, 0] = dependent
        below[rows, head] = below[rows, second]
        top[rows] = head
        return states

    def features(self, states: np.ndarray) -> np.ndarray:
        """20 word positions and 12 arc labels a state, with -1 for what is not there.

        Columns 0-3 are the buffer and 4-7 the stack. 8-15 are, for each of the top two words, its
        two leftmost and two rightmost children; 16-19, for each, the leftmost child's leftmost
        child and the rightmost child's rightmost child. 20-31 are the labels of columns 8-19.
        """
        count = len(states)
        rows, below, children = np.arange(count), states["below"], states["children"]
        features = np.empty((count, POSITIONS + CHILDREN), dtype=np.int32)
        buffer = states["next"][:, None] + np.arange(4)
        features[:, :4] = np.where(buffer <= states["length"][:, None], buffer, NO_WORD)
        features[:, 4] = word = states["top"]
        for column in (5, 6, 7):
            features[:, column] = word = below[rows, word]
        near = children[rows[:, None], features[:, 4:6]]  # [states, 2 words, 2 sides, 2]
        far = children[rows[:, None, None], near[..., 0], np.arange(2), 0]
        features[:, 8:16] = near.reshape(count, 8)
        features[:, 16:20] = far.reshape(count, 4)
        features[:, 20:] = states["labels"][rows[:, None], features[:, 8:20]]
        return features

    def oracle(self, heads: Sequence[int], labels: Sequence[int] | None = None) -> list[int]:
        """The actions that build a projective tree. `labels` are places in `self.labels`."""
        check_tree(heads)
        labels = [0] * len(heads) if labels is None else labels
        if len(labels) != len(heads) or not all(0 <= k < len(self.labels) for k in labels):
            raise ValueError(
                f"Each of the {len(heads)} words needs a label from 0 to {len(self.labels) - 1}, "
                f"but the labels are {list(labels)}."
            )
        missing = np.bincount(heads, minlength=len(heads) + 1).tolist()  # children not yet attached
        stack, actions = [0], []
        for word in range(1, len(heads) + 1):
            stack.append(word)
            actions.append(SHIFT)
            while len(stack) > 1:
                second, first = stack[-2:]
                if second and heads[second - 1] == first and not missing[second]:
                    actions.append(1 + 2 * labels[stack.pop(-2) - 1])
                elif heads[first - 1] == second and not missing[first]:
                    actions.append(2 + 2 * labels[stack.pop() - 1])
                else:
                    break
                missing[stack[-1]] -= 1
        if len(stack) > 1:
            raise ValueError(
                f"The heads {list(heads)} have crossing arcs, which no arc-standard actions can "
                "build. Pass them through lk.parsing.lift first."
            )
        return actions


def is_projective(heads: Sequence[int]) -> bool:
    """Whether the tree can be drawn above its sentence, with ROOT at the left and no crossing.

    >>> lk.parsing.is_projective([2, 0, 2]), lk.parsing.is_projective([3, 0, 2])
    (True, False)
    """
    check_tree(heads)
    return _shortest_crossing(heads) is None


def lift(heads: Sequence[int]) -> list[int]:
    """A projective tree near this one: the shortest offending arc moves up, until none is left.

    >>> lk.parsing.lift([3, 0, 2])
    [2, 0, 2]
    """
    check_tree(heads)
    lifted = list(heads)
    while (word := _shortest_crossing(lifted)) is not None:
        lifted[word - 1] = lifted[lifted[word - 1] - 1]
    return lifted


def _shortest_crossing(heads: Sequence[int]) -> int | None:
    """The dependent of the shortest arc that spans a word which does not descend from its head."""
    ancestors: list[set[int]] = [set()]
    for head in heads:
        ancestors.append({0})
        while head:
            ancestors[-1].add(head)
            head = heads[head - 1]
    crossing = [
        (abs(head - word), word)
        for word, head in enumerate(heads, 1)
        if any(head not in above for above in ancestors[min(head, word) + 1 : max(head, word)])
    ]
    return min(crossing)[1] if crossing else None
