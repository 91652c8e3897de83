"""Any mix of calls and interrupts, over state of every kind, has the bits of the plain run."""

import signal
import tempfile
from pathlib import Path

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule
from torch import nn
from torch.utils.data import DataLoader

import labkit as lk
from tests.helpers import STAGES, assert_same_run, fitted
from tests.run import memories

CALLBACK_EVERY = 4
PLACES = ["forward", "stage", "metric", "callback, before its edit", "callback, after its edit"]
PRESSES = {}  # by place: how often to press Ctrl-C in each of its next calls


def press(place):
    for _ in range(PRESSES[place].pop(0) if PRESSES.get(place) else 0):
        signal.raise_signal(signal.SIGINT)


class Model(memories.Model):
    def forward(self, x):
        output = nn.functional.dropout(super().forward(x), 0.2, self.training)
        press("forward")
        return output


class Stage(memories.Stage):
    def __call__(self, step):
        super().__call__(step)
        press("stage")


class Total:
    def reset(self):
        self.total = 0.0

    def update(self, output, target):
        self.total += output.sum().item()
        press("metric")

    def compute(self):
        return self.total


def lower_rate(lab):
    press("callback, before its edit")
    lab.set(lr=0.9 * lab.lr)
    press("callback, after its edit")


def build(kinds, source):
    held = lk.Data(memories.X, memories.Y)
    if source == "arrays":
        data = lk.Data(memories.X, memories.Y, batch_size=2, validation=held)
    else:
        rows = memories.Rows(*kinds) if source == "rows" else memories.Stream(*kinds)
        data = lk.Data.from_loader(DataLoader(rows, 2, shuffle=source == "rows"), validation=held)
    lab = lk.Lab(Model(*kinds), data, loss="crossentropy", metrics=[Total()], updater=lk.Adam(0.02))
    lab.stages.insert_after("feed", Stage(*kinds))
    lab.every(lower_rate, steps=CALLBACK_EVERY)
    return lab


def play(lab, move):
    if move == "step":
        fitted(lab, 1)
    elif move == "edited step":
        lab.advance("backward").gradients["net.2.weight"].mul_(-1)
        lab.step()
    elif move == "shrink":
        lab.model.net[0].weight.data.mul_(0.9)
    else:
        lab.set(**move)


class Mix(RuleBasedStateMachine):
    """The oracle is `record`: for each step, the moves that end with that step."""

    def __init__(self):
        super().__init__()
        self.lab, self.record, self.position, self.saved = None, [], 0, None
        self.folder = tempfile.TemporaryDirectory()
        self.path = Path(self.folder.name, "run.safetensors")

    @initialize(
        kinds=st.lists(st.sampled_from(list(memories.KINDS)), min_size=1, max_size=4, unique=True),
        source=st.sampled_from(["arrays", "rows", "stream"]),
    )
    def start(self, kinds, source):
        self.build = lambda: build(kinds, source)
        self.lab = self.build()

    def note(self, *steps):
        self.record = self.record[: self.position] + list(steps)
        self.position = len(self.record)

    @rule(steps=st.integers(1, 4))
    def fit(self, steps):
        fitted(self.lab, steps)
        self.note(*[["step"]] * steps)

    @rule(stage=st.sampled_from(STAGES[:-1]), look=st.booleans())
    def step(self, stage, look):
        self.lab.advance(stage)
        if look:
            self.lab.evaluate()
        self.lab.step()
        self.note(["step"])

    @rule()
    def peek(self):
        self.lab.peek()

    @rule(on_training_data=st.booleans())
    def evaluate(self, on_training_data):
        self.lab.evaluate(self.lab.data if on_training_data else None)

    @rule(edit=st.sampled_from([{"lr": 0.05}, {"clip": lk.Clip(value=0.05)}, "shrink", None]))
    def edit(self, edit):
        moves = [edit, "step"] if edit else ["edited step"]
        for move in moves:
            play(self.lab, move)
        self.note(moves)

    @rule(place=st.sampled_from(PLACES), presses=st.integers(1, 5), calls=st.integers(0, 3))
    def interrupt(self, place, presses, calls):
        PRESSES[place] = [0] * (0 if "callback" in place else calls) + [presses]
        try:
            fitted(self.lab, CALLBACK_EVERY)
        except KeyboardInterrupt:
            pass
        else:
            assert PRESSES[place], "the interrupt was lost"
        finally:
            PRESSES.clear()
        assert self.lab.current is None and len(self.lab.history.steps) == self.lab.iteration
        # One more step, so that the validation and the callback that may be due have run.
        steps = self.lab.iteration - self.position + 1
        fitted(self.lab, 1)
        self.note(*[["step"]] * steps)

    @rule(data=st.data())
    def rewind(self, data):
        # Edits made at a step's start are tested on their own: here the target lies clear of them.
        clear = [
            n
            for n, moves in enumerate([*self.record, ["step"]])
            if len(moves) == 1 and (n == 0 or n % CALLBACK_EVERY)
        ]
        if clear:
            self.position = data.draw(st.sampled_from(clear))
            self.lab.rewind(self.position)

    @rule(follow=st.booleans())
    def fork(self, follow):
        fork = self.lab.fork()
        fork.every(lower_rate, steps=CALLBACK_EVERY)
        self.lab, other = (fork, self.lab) if follow else (self.lab, fork)
        fitted(other, 2)
        self.fit(1)

    @rule()
    def save(self):
        self.lab.save(self.path)
        self.saved = self.record[: self.position]

    @precondition(lambda self: self.saved is not None)
    @rule(fresh=st.booleans())
    def load(self, fresh):
        self.lab = self.build() if fresh else self.lab
        self.lab.load(self.path)
        self.record, self.position = self.saved, len(self.saved)

    def teardown(self):
        self.folder.cleanup()
        if self.lab is not None:
            plain = self.build()
            for moves in self.record[: self.position]:
                for move in moves:
                    play(plain, move)
            assert_same_run(fitted(self.lab, 2), fitted(plain, 2))


TestMix = Mix.TestCase
# Shrinking a failure would take minutes.
TestMix.settings = settings(max_examples=25, stateful_step_count=12, phases=[Phase.generate])
