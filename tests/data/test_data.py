"""`Data` on tensors and arrays: batches, shuffling, splits and bad input."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import labkit as lk
from tests.helpers import Echo, as_is, assert_weights, fitted, network, plain_lab, points, refused

ROWS = torch.arange(10.0)


def epochs_of(data, count=1, **settings):
    lab, epochs = lk.Lab(Echo(), data, loss=as_is, **settings), [[] for _ in range(count)]
    lab.watch("feed", lambda step: epochs[step.epoch].append(step.inputs.int().tolist()))
    lab.fit(epochs=count, progress=False)
    return epochs


def test_unshuffled_batches_come_in_order_with_a_short_last_one():
    data = lk.Data(ROWS, ROWS, batch_size=4, shuffle=False)
    assert epochs_of(data, 2) == [[[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]] * 2


def test_each_shuffled_epoch_has_every_row_once_in_a_new_order():
    orders = [sum(epoch, []) for epoch in epochs_of(lk.Data(ROWS, ROWS, batch_size=4), 3)]
    assert [sorted(order) for order in orders] == [list(range(10))] * 3
    assert len({tuple(order) for order in orders}) == 3


def test_every_part_of_a_batch_comes_from_the_rows_in_indices():
    data = lk.Data(ROWS, 2 * ROWS, sample_weight=3 * ROWS, mask=ROWS > 4, batch_size=6)
    step = lk.Lab(Echo(), data, loss="mse").advance("feed")
    rows = step.indices.tolist()
    assert step.inputs.tolist() == rows
    assert step.targets["output"].tolist() == [2 * row for row in rows]
    assert step.sample_weights["output"].tolist() == [3 * row for row in rows]
    assert step.masks["output"].tolist() == [row > 4 for row in rows]


def test_a_validation_fraction_splits_the_rows_by_split_seed_alone():
    def held_out(**options):
        data = lk.Data(ROWS, 2 * ROWS, sample_weight=ROWS, validation=0.3, **options)
        assert (len(data), len(data.validation)) == (7, 3)
        assert sorted(data.x.tolist() + data.validation.x.tolist()) == ROWS.tolist()
        assert torch.equal(data.validation.y, 2 * data.validation.sample_weight)
        return data.validation.x.tolist()

    assert held_out() == held_out(split_seed=0) != held_out(split_seed=1)


def read_only(array):
    array.flags.writeable = False
    return array


FORMS = {
    "array": lambda values: values.numpy(),
    "list": lambda values: values.tolist(),
    "read-only": lambda values: read_only(values.numpy()),
    "negative strides": lambda values: values.flip(0).numpy()[::-1],
    "big-endian": lambda values: values.numpy().astype(values.numpy().dtype.newbyteorder(">")),
    "pandas": lambda values: (pd.DataFrame if values.ndim > 1 else pd.Series)(values.numpy()),
    "with a graph": lambda values: values.requires_grad_(values.is_floating_point()) * 1,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("form", FORMS)
def test_arrays_of_any_form_follow_the_models_dtype(form, dtype):
    x, y = points(dtype=torch.float64)
    expected = plain_lab(network(dtype), lk.Data(x.to(dtype), y))
    lab = plain_lab(network(dtype), lk.Data(FORMS[form](x.clone()), FORMS[form](y)))
    assert_weights(fitted(lab, 2).model, fitted(expected, 2).model)


class Difference(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, first, second):
        return self.gain * (first - second)


@pytest.mark.parametrize("x", [(3 * ROWS, ROWS), {"second": ROWS, "first": 3 * ROWS}])
def test_a_tuple_is_passed_by_position_and_a_mapping_by_name(x):
    lab = lk.Lab(Difference(), lk.Data(x, 2 * ROWS), loss="mse")
    assert lab.step().loss == 0
    assert torch.equal(lab.predict(x), 2 * ROWS)


@pytest.mark.parametrize(
    "arguments, facts",
    [
        ({"y": ROWS[:7]}, [10, 7]),
        ({"x": (ROWS, ROWS[:7])}, [10, 7]),
        ({"y": {"ink": ROWS[:7]}}, ["ink", 10, 7]),
        ({"sample_weight": ROWS[:7]}, ["sample_weight", 10, 7]),
        ({"mask": ROWS[:7] > 0}, ["mask", 10, 7]),
        ({"mask": ROWS}, ["mask"]),
        ({"x": ROWS[:0], "y": ROWS[:0]}, ["rows"]),
        ({"x": torch.tensor(1.0)}, ["x"]),
        ({"y": ["cat", "dog"] * 5}, ["cat"]),
        ({"y": np.array(["cat", "dog"] * 5)}, ["cat"]),
        ({"y": pd.Series(["cat", "dog"] * 5, dtype="category")}, ["cat"]),
        ({"x": [[1, 2], [3]] * 5}, ["x"]),
        ({"batch_size": 0}, ["batch_size", 0]),
        ({"batch_size": 2.5}, ["batch_size", 2.5]),
        ({"validation": 1.5}, ["validation", 1.5]),
        ({"validation": 20}, ["validation", 20]),
        ({"validation": (ROWS, ROWS)}, ["validation", "Data"]),
    ],
)
def test_bad_data_is_refused(arguments, facts):
    with refused(*facts):
        lk.Data(**{"x": ROWS, "y": ROWS, **arguments})


def test_a_loss_that_needs_targets_says_that_there_are_none():
    with refused("target"):
        plain_lab(data=lk.Data(points()[0])).step()


def test_bare_tensors_given_as_data_point_to_data():
    with refused("Data"):
        plain_lab(data=points()).step()


def test_a_bad_validation_label_is_found_before_the_first_step():
    x, y = points()
    model = network()
    with refused(7):
        fitted(plain_lab(model, lk.Data(x, y, validation=lk.Data(x, 0 * y + 7))), 1)
    assert_weights(model, network())
