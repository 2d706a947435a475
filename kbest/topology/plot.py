"""Plots a prediction's posteriors above its alternatives. Requires the package `matplotlib`."""

import numpy as np
lazy from matplotlib.figure import Figure

from kbest.plot import MAX_TRACKS, Track, plot_labellings
from kbest.topology.formats import format_crossing_count, format_probability
from kbest.topology.labels import LABEL_NAMES, find_segments
from kbest.topology.prediction import Prediction, Topology


def plot_prediction(prediction: Prediction, *, title: str = "") -> Figure:
    """Plot the label posteriors of a prediction, with a track for each topology.

    Parameters
    ----------
    prediction : Prediction
        A result of `predict(..., posteriors=True)`.
    title : str, default ""
        The figure's title.

    Returns
    -------
    matplotlib.figure.Figure

    Raises
    ------
    ValueError
        If `prediction.posteriors` is None.
    """
    if prediction.posteriors is None:
        raise ValueError("prediction.posteriors is None, but a plot needs it: predict with posteriors=True")
    tracks = [
        Track(_format_caption(topology), find_segments(topology.labelling))
        for topology in (prediction, *prediction.alternatives)[:MAX_TRACKS]
    ]
    return plot_labellings(
        np.column_stack(list(prediction.posteriors.values())),
        list(prediction.posteriors),
        tracks,
        title=f"{title} (dual topology)" if prediction.dual else title,
        legend=LABEL_NAMES,
    )


def _format_caption(topology: Topology) -> str:
    n_terminus = "signal" if topology.signal_peptide else f"N {LABEL_NAMES[topology.n_terminus]}"
    return f"{n_terminus}, {format_crossing_count(topology)}:  {format_probability(topology.probability)}"
