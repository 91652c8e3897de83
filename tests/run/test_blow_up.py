"""After a blow-up, the error offers a rewind from which a lower rate trains on."""

import re

import pytest
from torch import nn

import labkit as lk
from tests.helpers import fitted, points, seeded


@pytest.mark.parametrize("check_every", [1, 4])
@pytest.mark.parametrize("good_steps", [0, 10])
@pytest.mark.parametrize("rate, hidden", [(3.0, False), (1e4, False), (3.0, True)])
def test_the_offered_rewind_and_a_lower_rate_train_on(rate, hidden, good_steps, check_every):
    x, _ = points()
    model = seeded(lambda: nn.Sequential(*[nn.Linear(4, 4)] * hidden, nn.Linear(4, 1)))
    data = lk.Data(x, x.sum(1, keepdim=True), batch_size=len(x))
    lab = lk.Lab(model, data, loss="mse", updater=lk.SGD(0.05), check_every=check_every)
    start = lab.evaluate(data)["loss"]
    fitted(lab, good_steps).set(lr=rate)
    with pytest.raises(lk.NonFiniteError) as caught:
        fitted(lab, 200)

    offer = re.search(r"lab\.rewind\((\d+)\)", str(caught.value))
    assert offer, str(caught.value)
    lab.rewind(int(offer[1]))
    lab.set(lr=0.05)
    assert fitted(lab, 30).evaluate(data)["loss"] < start
