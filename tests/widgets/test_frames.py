import json
import struct

import numpy as np

from labkit.charts import Chart, Image, Line, Rule
from labkit.ui.widgets.frames import encode
from tests.charts.gallery import gallery


def decode(frame):
    """Read a frame as the browser does: strict JSON, and arrays that must be aligned."""
    (length,) = struct.unpack_from("<I", frame)

    def array(fields):
        if "array" not in fields:
            return fields
        size, offset, count = fields["array"]
        assert (4 + length + offset) % size == 0
        return np.frombuffer(frame, f"<f{size}", count, 4 + length + offset)

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(frame[4 : 4 + length], object_hook=array, parse_constant=refuse)


def test_non_finite_values_arrive_as_they_are():
    losses = [1, np.nan, np.inf, 0.5]
    chart = Chart("é", Image([[1e300, 2, 3]]), Line(losses), Rule(y=np.nan), y_range=(0, np.nan))
    [[sent]] = decode(encode([chart]))["rows"]
    image, line, rule = sent["marks"]
    np.testing.assert_array_equal(image["values"], [np.inf, 2, 3])
    np.testing.assert_array_equal(line["y"], losses)
    assert (sent["title"], sent["y_range"], rule["y"]) == ("é", [0, None], None)


def test_every_chart_of_the_gallery_arrives_in_order():
    rows = decode(encode(gallery()))["rows"]
    assert [sent["title"] for row in rows for sent in row] == [chart.title for chart in gallery()]


def test_a_frame_stays_small_however_long_the_curve():
    curve = Line(np.random.default_rng(0).random(1_000_000))
    assert len(encode([Chart("", curve)])) < 40_000
