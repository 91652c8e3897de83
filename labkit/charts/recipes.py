"""Marks and charts that are often wanted, built from the plain ones."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from labkit.charts.chart import Chart
from labkit.charts.colors import Color
from labkit.charts.marks import Bars, Image, Line, Mark, Text, Values, as_array


def spans_decades(*curves: ArrayLike) -> bool:
    """Whether the finite values are positive, and far enough apart for a logarithmic axis."""
    values = np.concatenate([np.empty(0), *map(np.ravel, curves)])
    values = values[np.isfinite(values)]
    return bool(values.size and values.min() > 0 and values.max() / 30 > values.min())


def shorten(text: str, letters: int, keep_end: bool = False) -> str:
    """Cut a text to so many letters, with an ellipsis for what is left out."""
    if len(text) <= letters:
        return text
    return "…" + text[1 - letters :] if keep_end else text[: letters - 1] + "…"


def histogram(values: Values, *, bins: int = 40, **style: Any) -> Bars:
    """Bars that count the finite values of a tensor of any shape. `style` goes to `Bars`.

    >>> lk.charts.histogram(torch.tensor([0.0, 0.1, 1.0]), bins=2).heights
    array([2., 1.])
    """
    values = as_array(values)
    values = values[np.isfinite(values)]
    low, high = (values.min(), values.max()) if values.size else (0.0, 1.0)
    if high - low <= 1e-9 * abs(high):  # too close together to cut into bins
        low, high = low - max(0.5, abs(low) / 2), high + max(0.5, abs(high) / 2)
    counts, edges = np.histogram(values, bins=bins, range=(low, high))
    return Bars((edges[:-1] + edges[1:]) / 2, counts, width=np.diff(edges), **style)


def contours(image: Image, *, levels: int | Sequence[float] = 12, **style: Any) -> Line:
    """The level lines of a heat map: so many, evenly spaced, or at the given values.

    >>> slope = lk.charts.Image([[0.0, 1.0], [0.0, 1.0]])
    >>> lk.charts.contours(slope, levels=[0.25]).x
    array([0.25, 0.25,  nan])
    """
    from contourpy import contour_generator

    if image.values.ndim != 2 or min(image.values.shape) < 2:
        raise ValueError(f"contours needs at least 2 by 2 values, but got {image.values.shape}.")
    rows, columns = image.values.shape
    x = np.linspace(image.x[0], image.x[1], 2 * columns + 1)[1::2]  # the cells' centres
    y = np.linspace(image.y[0], image.y[1], 2 * rows + 1)[1::2]
    low, high = image.limits or (0, 1)
    heights = np.linspace(low, high, levels + 2)[1:-1] if isinstance(levels, int) else levels
    generator = contour_generator(x, y, np.ma.masked_invalid(image.values))
    pieces = [np.empty((0, 2))]
    for height in heights:
        for piece in generator.lines(height):
            pieces += [np.asarray(piece), np.full((1, 2), np.nan)]
    points = np.concatenate(pieces)
    style = {"color": "ink", "opacity": 0.25, "width": 0.8, **style}
    return Line(points[:, 0], points[:, 1], gaps=True, **style)


def image_grid(
    title: str,
    images: Values,
    *,
    labels: Sequence[object] | None = None,
    label_colors: Color | Iterable[Color] | None = None,
    columns: int | None = None,
    scale: str = "gray",
    shared: bool = True,
    **options: Any,
) -> Chart:
    """A chart of small pictures, (n, rows, columns) or (n, 1 or 3, rows, columns), with captions.

    All use one colour scale, unless `shared` is false. `options` go to `Chart`.

    >>> len(lk.charts.image_grid("Batch", torch.rand(6, 1, 8, 8), labels=range(6)).marks)
    7
    """
    images = as_array(images)
    if images.ndim == 4 and images.shape[1] in (1, 3):
        images = images[:, 0] if images.shape[1] == 1 else images.transpose(0, 2, 3, 1)
    if not (images.ndim == 3 or (images.ndim == 4 and images.shape[3] == 3)) or not images.size:
        raise ValueError(
            "image_grid needs shape (n, rows, columns) or (n, 1 or 3, rows, columns), "
            f"but got {images.shape}."
        )
    count, tall = len(images), images.shape[1] / images.shape[2]
    if labels is not None and len(labels) != count:
        raise ValueError(f"image_grid got {count} pictures but {len(labels)} labels.")
    pitch = tall + (0.12 if labels is None else 0.5)
    aspect = 1.7 * options.get("width", 1) / options.get("height", 1)
    rows = math.ceil(count / math.ceil(math.sqrt(count * pitch * aspect)))
    columns = min(count, columns or math.ceil(count / rows))
    left, top = np.arange(count) % columns * 1.12, np.arange(count) // columns * pitch
    limits = Image(images.reshape(count, -1), scale=scale).limits if shared else None
    marks: list[Mark] = []
    for index, image in enumerate(images):
        if image.ndim == 3:
            low, high = limits or Image(image).limits or (0, 1)
            image = (image - low) / (high - low)
        x, y = (left[index], left[index] + 1), (top[index], top[index] + tall)
        marks.append(Image(image, x=x, y=y, scale=scale, limits=limits, name=f"picture {index}"))
    if labels is not None:
        marks.append(Text(left + 0.5, top + tall + 0.22, labels, color=label_colors, size=10))
    reach = {"x_range": (0, columns * 1.12 - 0.12), "y_range": (0, top[-1] + pitch)}
    return Chart(title, marks, **{"equal": True, "axes": False, "flip_y": True, **reach, **options})
