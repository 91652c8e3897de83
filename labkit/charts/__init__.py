"""Charts as plain data: written once, drawn live on a canvas or as a matplotlib figure.

A panel is a function that returns charts. A chart is a title and some marks:

>>> def first_weights(lab):
...     weight = next(lab.model.parameters())
...     return lk.charts.Chart("First weights", lk.charts.histogram(weight), x="value")
>>> lk.charts.figure(lk.charts.Chart("Squares", lk.charts.Line([0, 1, 4, 9])))
<Figure size ... with 1 Axes>
"""

from labkit.charts.chart import Chart
from labkit.charts.marks import Band, Bars, Image, Line, Links, Points, Rule, Text, Zone
from labkit.charts.plottable import Plottable, figure
from labkit.charts.recipes import contours, histogram, image_grid
from labkit.charts.thinning import Thinner, thin

__all__ = [
    "Band",
    "Bars",
    "Chart",
    "Image",
    "Line",
    "Links",
    "Plottable",
    "Points",
    "Rule",
    "Text",
    "Thinner",
    "Zone",
    "contours",
    "figure",
    "histogram",
    "image_grid",
    "thin",
]
