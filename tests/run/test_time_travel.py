"""Any sequence of calls ends bit-equal to the straight run with the same edits."""

import tempfile
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule

import labkit as lk
from tests.helpers import STAGES, assert_same_run, fitted, noisy_lab

changes = st.sampled_from(
    [
        {"lr": 0.01},
        {"lr": 0.2},
        {"batch_size": 6},
        {"batch_size": 12},
        {"clip": lk.Clip(value=0.05)},
        {"regularization": lk.L1(1e-3)},
        {"updater": lk.Adam(0.01)},
        {"train_only": "4.*"},
        {"train_only": None},
    ]
)


def play(lab, move):
    if move == "step":
        fitted(lab, 1)
    elif move == "edited step":
        lab.advance("backward").gradients["4.weight"].mul_(-1)
        lab.step()
    elif move == "shrink":
        lab.model[4].weight.data.mul_(0.9)
    else:
        lab.set(**move)


class TimeTravel(RuleBasedStateMachine):
    """The oracle is `record`: for each step, the moves that end with that step."""

    def __init__(self):
        super().__init__()
        self.lab, self.record, self.position, self.saved = noisy_lab(), [], 0, None
        self.folder = tempfile.TemporaryDirectory()
        self.path = Path(self.folder.name, "run.labkit")

    def note(self, *steps):
        self.record = self.record[: self.position] + list(steps)
        self.position = len(self.record)

    @rule(steps=st.integers(1, 5))
    def fit(self, steps):
        fitted(self.lab, steps)
        self.note(*[["step"]] * steps)

    @rule(stage=st.sampled_from(STAGES[:-1]), look=st.booleans())
    def advance_and_step(self, stage, look):
        self.lab.advance(stage)
        if look:
            self.lab.evaluate()
        self.lab.step()
        self.note(["step"])

    @rule(edits=st.lists(changes | st.just("shrink"), max_size=2), last=st.booleans())
    def edit(self, edits, last):
        moves = [*edits, "edited step" if last else "step"]
        for move in moves:
            play(self.lab, move)
        self.note(moves)

    @rule()
    def evaluate(self):
        self.lab.evaluate()

    @rule(data=st.data())
    def rewind(self, data):
        # Edits made at a step's start are tested on their own: here the target lies clear of them.
        clear = [n for n, moves in enumerate([*self.record, ["step"]]) if len(moves) == 1]
        self.position = data.draw(st.sampled_from(clear))
        self.lab.rewind(self.position)

    @rule(change=changes)
    def fork(self, change):
        parent, self.lab = self.lab, self.lab.fork(**change)
        fitted(parent, 1)
        fitted(self.lab, 1)
        self.note([change, "step"])

    @rule()
    def save(self):
        self.lab.save(self.path)
        self.saved = self.record[: self.position]

    @precondition(lambda self: self.saved is not None)
    @rule(fresh=st.booleans())
    def load(self, fresh):
        self.lab = noisy_lab() if fresh else self.lab
        self.lab.load(self.path)
        self.record, self.position = self.saved, len(self.saved)

    def teardown(self):
        self.folder.cleanup()
        straight = noisy_lab()
        for moves in self.record[: self.position]:
            for move in moves:
                play(straight, move)
        assert_same_run(self.lab, straight)
        assert_same_run(fitted(self.lab, 3), fitted(straight, 3))


TestTimeTravel = TimeTravel.TestCase
TestTimeTravel.settings = settings(max_examples=30, stateful_step_count=15)
