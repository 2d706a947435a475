"""What each release pickled or saved, beside the values that it had then. Never regenerate these files."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import kbest

RELEASED_PICKLES = {
    f"{name} of {file.stem.removeprefix('pickles-')}": content
    for file in sorted((Path(__file__).parents[1] / "data").glob("pickles-*.pickle"))
    for name, content in pickle.loads(file.read_bytes()).items()
}


def parametrize_by_type(object_type):
    return pytest.mark.parametrize("name", [name for name in RELEASED_PICKLES if name.startswith(object_type)])


def check_model(model, x, scores, log_likelihood):
    np.testing.assert_allclose(model.decode(x, 5).scores, scores, rtol=1e-13)
    assert model.log_likelihood(x) == pytest.approx(log_likelihood, rel=1e-12)


@parametrize_by_type("model")
def test_model_gives_the_stored_scores(name):
    check_model(*pickle.loads(RELEASED_PICKLES[name]))


@parametrize_by_type("file")
def test_model_file_gives_the_stored_scores(name, tmp_path):
    text, *expected = pickle.loads(RELEASED_PICKLES[name])
    (tmp_path / "model.json").write_text(text)
    check_model(kbest.load(tmp_path / "model.json"), *expected)


@parametrize_by_type("lattice")
def test_lattice_gives_the_stored_scores(name):
    lattice, scores, labellings = pickle.loads(RELEASED_PICKLES[name])
    np.testing.assert_allclose(lattice.decode(5).scores, scores, rtol=1e-14)
    assert lattice.decode(5).labellings == labellings


@parametrize_by_type("result")
def test_a_result_keeps_its_fields_and_pickles_again(name):
    result, fields = pickle.loads(RELEASED_PICKLES[name])
    for copy in (result, pickle.loads(pickle.dumps(result))):
        for field, expected in fields.items():
            actual = getattr(copy, field)
            if field not in ("outputs", "segments") and np.asarray(actual).dtype.kind == "f":
                np.testing.assert_allclose(actual, expected, rtol=1e-12, err_msg=field)
            else:
                np.testing.assert_equal(actual, expected, err_msg=field)


@parametrize_by_type("network")
def test_topology_network_gives_the_stored_scores(name):
    network, protein, scores = pickle.loads(RELEASED_PICKLES[name])
    np.testing.assert_allclose(network.scores(protein), scores, rtol=1e-4, atol=1e-4)


@parametrize_by_type("searched profile")
def test_a_profile_that_has_searched_gives_the_stored_hits(name):
    profile, proteins, bits, alignments = pickle.loads(RELEASED_PICKLES[name])
    np.testing.assert_allclose([hit.bits for hit in profile.search(proteins)], bits, rtol=1e-9)
    assert profile.align(proteins["globin"], k=3).format() == alignments


@parametrize_by_type("alignments")
def test_alignments_format_to_the_stored_text(name):
    alignments, expected = pickle.loads(RELEASED_PICKLES[name])
    assert alignments.format() == expected


@parametrize_by_type("builder of 0.4")
def test_builder_builds_the_stored_model(name):
    builder, *expected = pickle.loads(RELEASED_PICKLES[name])
    check_model(builder.build(), *expected)


@parametrize_by_type("group")
def test_a_topology_group_gives_the_stored_consensus(name):
    group, summary, mass, labelling = pickle.loads(RELEASED_PICKLES[name])
    assert (group.helix_count, group.first_side, group.size) == summary
    assert group.mass == pytest.approx(mass)
    assert kbest.topology.consensus(group, "majority", weights="path").labelling == labelling
