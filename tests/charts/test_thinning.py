import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from labkit.charts import Thinner, thin


def noise(length, seed=0):
    return np.random.default_rng(seed).normal(size=length)


def test_a_short_curve_is_kept_whole():
    x, y = thin(range(4), [1, np.nan, np.inf, 0.5])
    np.testing.assert_array_equal(x, [0, 1, 2, 3])
    np.testing.assert_array_equal(y, [1, np.nan, np.inf, 0.5])


@given(st.integers(10, 5000), st.integers(8, 200), st.data())
def test_ends_spikes_and_a_nan_survive(length, points, data):
    spots = data.draw(st.lists(st.integers(0, length - 1), min_size=3, max_size=3, unique=True))
    values = noise(length)
    values[spots] = [99, -99, np.nan]
    x, y = thin(range(length), values, points=points)
    assert len(x) <= points
    assert {0, length - 1, *spots} <= set(x)
    assert (np.diff(x) > 0).all()
    np.testing.assert_array_equal(y, values[x.astype(int)])


@given(st.lists(st.integers(0, 3000), min_size=1, max_size=8))
def test_a_curve_that_grows_and_shrinks_thins_as_a_fresh_one(lengths):
    values, thinner = noise(3000), Thinner(points=50)
    for length in lengths:
        for read in (Thinner.extremes, Thinner.means):
            fresh = read(Thinner(points=50), values[:length])
            np.testing.assert_array_equal(read(thinner, values[:length]), fresh)


def test_only_new_values_are_read_until_the_revision_changes():
    values, thinner = np.zeros(200_000), Thinner()
    thinner.extremes(values[:199_000])
    values[[5000, 199_500]] = 7
    assert [x for x, y in zip(*thinner.extremes(values)) if y] == [199_500]
    assert [x for x, y in zip(*thinner.extremes(values, revision=1)) if y] == [5000, 199_500]


def test_means_skip_what_is_not_finite():
    values = np.array([1, 3, np.nan, 2, np.inf, np.nan, np.nan, np.nan, 4, 6.0] * 2)[:14]
    x, y = Thinner(points=13).means(values)
    np.testing.assert_array_equal(x, [7, 13])
    np.testing.assert_allclose(y, [2, 16 / 5])


def test_unequal_rows_are_refused():
    with pytest.raises(ValueError, match=r"\(3,\) and \(2,\)"):
        thin([1, 2, 3], [1, 2])
