"""The Matplotlib style, colors and layout that all reports share."""

import io
from collections.abc import Iterable

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nuclens.core.array_types import Array

BLUE = "#0072b2"
ORANGE = "#e69f00"
VERMILION = "#d55e00"
GRAY = "#999999"
CATEGORY_COLORS = (
    BLUE,
    ORANGE,
    "#009e73",
    "#cc79a7",
    "#56b4e9",
    VERMILION,
    "#888888",
    "#b5a800",
    "#6a3d9a",
    "#222222",
)

_BAR_GROUP_WIDTH = 0.8
_RC_PARAMS = {
    "svg.fonttype": "none",
    "svg.hashsalt": "nuclens",
    "text.parse_math": False,  # Labels contain user-supplied names, which may include dollar signs.
    "font.size": 9,
    "font.sans-serif": ["Arial", "Helvetica", "Liberation Sans", "DejaVu Sans"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.constrained_layout.use": True,
}


def render_svgs[Key](figures: Iterable[tuple[Key, Figure]]) -> dict[Key, bytes]:
    """Render each (key, figure) pair as SVG, and return the documents by key.

    `figures` must be a generator, because the shared style applies only to figures that are created
    during this call.
    """
    svgs = {}
    with matplotlib.rc_context(_RC_PARAMS):  # type: ignore[arg-type]
        for key, figure in figures:
            buffer = io.BytesIO()
            figure.savefig(buffer, format="svg", metadata={"Date": None})
            svgs[key] = buffer.getvalue()
    return svgs


def compute_bar_layout(category_count: int, series_index: int, series_count: int) -> tuple[Array, float]:
    """Return the x positions and the width of the bars of one series in a grouped bar chart."""
    width = _BAR_GROUP_WIDTH / series_count
    return np.arange(category_count) - _BAR_GROUP_WIDTH / 2 + (series_index + 0.5) * width, width


def set_row_labels(axes: Axes, labels: Iterable[str]) -> None:
    """Label the rows at y = 0, 1, ... of `axes`, and invert the y axis so that row 0 is at the top."""
    labels = list(labels)
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.4, -0.6)
