"""The way from charts to a picture. matplotlib is loaded only when one is asked for."""

from typing import TYPE_CHECKING

from labkit.charts.chart import Chart, Charts, as_charts

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def figure(charts: Charts, *, title: str = "", dark: bool = False) -> "Figure":
    """Draw a chart, or several, as a matplotlib figure, with `title` as a line above them.

    pyplot never hears of the figure, so there is nothing to close. A notebook shows it as a
    picture, and `savefig` writes it to a file.

    >>> chart = lk.charts.Chart("Squares", lk.charts.Line([0, 1, 4, 9]))
    >>> lk.charts.figure([chart, chart]).axes[0].get_title(loc="left")
    'Squares'
    """
    from labkit.charts.drawing import draw

    return draw(as_charts(charts), title, dark)


class Plottable:
    """Gives a class that has `charts()` a `plot()` method, and a picture in notebooks.

    >>> class Squares(lk.charts.Plottable):
    ...     def charts(self):
    ...         return [lk.charts.Chart("Squares", lk.charts.Line([0, 1, 4, 9]))]
    >>> Squares().plot()
    <Figure size ... with 1 Axes>
    """

    def charts(self) -> list[Chart]:
        """What there is to see, as plain data."""
        raise NotImplementedError(f"{type(self).__name__} must define charts().")

    def plot(self) -> "Figure":
        """The charts as a matplotlib figure."""
        return figure(self.charts())

    def _repr_png_(self) -> tuple[bytes, dict[str, int]] | None:
        from labkit.charts.drawing import draw

        charts = as_charts(self.charts())
        return draw(charts)._repr_png_() if charts else None
