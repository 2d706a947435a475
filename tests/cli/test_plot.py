from xml.etree import ElementTree

import numpy as np
import pytest

import kbest
from kbest import plot
from kbest.plot import PlotDirectory, Track, plot_labellings, plot_paths


def test_file_names_are_sanitized_and_unique(tmp_path):
    ids = ["a", "a", "A", "a+2", "a_2", "../a", "/a", "..", "", "-rf", "NUL", "a|b", "a/b", "é", "\0"]
    ids += ["x" * 999, "x" * 998]
    directory = PlotDirectory(tmp_path)
    paths = [directory.allocate_path(name) for name in ids]
    for path in paths:
        path.touch(exist_ok=False)
    assert paths[0].name == "a.png"
    assert len({path.name.lower() for path in tmp_path.iterdir()}) == len(ids)
    assert not any(path.name.startswith((".", "-", "NUL")) for path in paths)


def test_labels_and_titles_are_not_parsed_as_markup(tmp_path):
    labels = ["$\\bad^$", "_hidden"]
    tracks = [Track("$\\worse^$", [(labels[0], 0, 1), (labels[1], 1, 2)])]
    figure = plot_labellings(np.eye(2), labels, tracks, title="$\\worst^$ 中\udce9")
    assert PlotDirectory(tmp_path).save("a", figure).stat().st_size > 0
    assert [text.get_text() for text in figure.legends[0].get_texts()] == labels
    figure.axes[0].set_title("<b>&")
    assert {"<b>&", *labels} <= set(
        ElementTree.parse(PlotDirectory(tmp_path, "svg").save("a", figure)).getroot().itertext()
    )


MODEL = kbest.HMM([[0.8, 0.2], [0.3, 0.7]], [[0.9, 0.1], [0.2, 0.8]], alphabet="ab", labels=["x", "y"])


def get_boxes(axes):
    """Return (track, start, stop, is saturated) for each drawn box."""
    collection = axes.collections[0]
    extents = [box.get_extents() for box in collection.get_paths()]
    is_saturated = collection.get_facecolors()[:, :3].min(axis=1) < 0.5
    return {
        (round(box.intervaly.mean()), box.x0, box.x1, bool(full))
        for box, full in zip(extents, is_saturated, strict=True)
    }


def test_tracks_and_curves_match_paths_and_posteriors(monkeypatch):
    monkeypatch.setattr(plot, "MAX_TRACKS", 3)
    paths = MODEL.decode("aabbba", 5)
    *_, curve_axes, track_axes = plot_paths(MODEL, "aabbba", paths, title="t").axes
    all_segments = {(rank, start, stop, rank == 0) for rank in range(3) for _, start, stop in paths[rank].segments}
    changed = {(rank, start, stop, True) for rank, _, start, stop in paths[:3].segment_table(differences=True).tolist()}
    assert get_boxes(track_axes) == all_segments | changed
    curves = sorted(patch.get_data().values.tolist() for patch in curve_axes.patches if not patch.get_fill())
    np.testing.assert_allclose(curves, sorted(MODEL.posteriors("aabbba").T.tolist()))
    assert curve_axes.figure.axes[0].get_title() == "t (3 of 5 paths)"
    assert track_axes.get_yticklabels()[1].get_text() == f"2:  cost {paths.scores[0] - paths.scores[1]:.3g} at 6"


def test_region_plots_only_paths_that_differ_in_it():
    x = "aabbba" + "a" * 1000 + "bbbaaa"
    paths = MODEL.decode(x, 20)
    *_, curve_axes, track_axes = plot_paths(MODEL, x, paths, region=range(1000, 5000)).axes
    expected = [1, *(rank for rank, path in enumerate(paths, 1) if (path.states != paths[0].states)[1000:].any())]
    assert [int(text.get_text().split(":")[0]) for text in track_axes.get_yticklabels()] == expected
    assert 1 < len(expected) < 20
    assert curve_axes.get_xlim() == (1000, 1012)
    curves = sorted(patch.get_data().values.tolist() for patch in curve_axes.patches if not patch.get_fill())
    np.testing.assert_allclose(curves, sorted(MODEL.posteriors(x)[1000:].T.tolist()))
    with pytest.raises(ValueError, match="1,012 positions"):
        plot_paths(MODEL, x, paths, region=range(1012, 2000))


def test_short_difference_is_drawn_as_a_marker():
    x = "aabbba" + "a" * 1000
    paths = MODEL.decode(x, 2)
    (marker,) = plot_paths(MODEL, x, paths).axes[-1].lines
    assert list(marker.get_xdata()) == [np.mean(paths[1].differences)]


def test_topology_label_colours_are_independent_of_label_order():
    def get_legend_colours(labels):
        legend = plot_labellings(np.eye(len(labels)), labels, []).legends[0]
        return {label: patch.get_facecolor() for label, patch in zip(labels, legend.get_patches(), strict=True)}

    assert get_legend_colours("iMo").items() <= get_legend_colours("nhcoMi").items()


def test_long_posterior_curve_is_downsampled():
    posteriors = np.tile(np.eye(2), (plot.MAX_CURVE_POINTS, 1))
    curve_axes, _ = plot_labellings(posteriors, "xy", [Track("", [("x", 0, len(posteriors))])]).axes
    assert curve_axes.patches[0].get_data().values.tolist() == [0.5] * plot.MAX_CURVE_POINTS


def test_numeric_input_is_drawn_under_the_boundary_intervals():
    hmm = kbest.HMM([[0.9, 0.1], [0.1, 0.9]], kbest.emissions.Gaussian([0, 2], variances=[1, 1]))
    x = np.ma.masked_invalid([-1, 0, np.nan, -1, 1, 0.9, 1.2, 3, 2, 3])
    paths = hmm.decode(x, 2)
    summary = paths[0].summarize_segments()
    expected = [summary["stop_low"][0], summary["stop_high"][0]]
    assert expected[0] < expected[1]

    data_axes = plot_paths(hmm, x, paths.drop_input()).axes[0]
    np.testing.assert_array_equal(data_axes.lines[0].get_ydata(), x.filled(np.nan))
    _, _, _, stop_intervals, _ = data_axes.collections
    assert stop_intervals.get_segments()[0][:, 0].tolist() == expected
