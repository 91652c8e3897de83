"""Making the dropout of recurrent layers on a GPU follow the lab's random stream.

cuDNN draws it from a state of its own, which cannot be read or saved. torch seeds that state from
the GPU's generator at its first use after the generator was set. A pause, a look and a rewind all
set the generator, so they would change the masks. Setting it before every use hides them.
"""

from __future__ import annotations

from labkit.data.streams import DeviceGenerator, has_own_generator
from labkit.engine.step import Stage, Step
from labkit.runtime.plan import Plan

MAY_CALL_THE_MODEL = ("forward", "loss", "metrics")


def with_seeded_rnn_dropout(plan: Plan) -> Plan:
    if not has_own_generator(plan.parts.device):
        return plan
    generator = DeviceGenerator(plan.parts.device)

    def seeded(inner: Stage) -> Stage:
        def stage(step: Step) -> None:
            generator.set_state(generator.get_state())  # the state is on the host: no wait
            inner(step)

        return stage

    return plan.with_stages({n: seeded(plan[n]) for n in (*MAY_CALL_THE_MODEL, *plan.custom)})
