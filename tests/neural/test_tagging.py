"""Tag schemes, against enumeration with a regular expression as the definition of a legal sequence."""

import itertools
import pickle
import re

import numpy as np
import pytest
from scipy.special import softmax

import kbest

# The tags of two entity types, and the pattern of one entity of type {0}.
SCHEMES = {
    "BIO": ("O B-x I-x B-y I-y", "B-{0} (?:I-{0} )*"),
    "BIOES": ("B-x I-x E-x S-x O B-y E-y", "S-{0} |B-{0} (?:I-{0} )*E-{0} "),
    "BILOU": ("U-x B-x I-x L-x U-y O", "U-{0} |B-{0} (?:I-{0} )*L-{0} "),
}


def enumerate_entity_lists(scheme, scores, transitions, start=None, end=None):
    """Return each legal sequence's list of (type, start, stop), and its probability, most probable first."""
    names, entity = SCHEMES[scheme][0].split(), "|".join(SCHEMES[scheme][1].format(label) for label in "xy")
    entity_lists, totals = [], []
    for tags in itertools.product(range(len(names)), repeat=len(scores)):
        text = "".join(f"{names[tag]} " for tag in tags)
        if re.fullmatch(f"(?:O |{entity})*", text):
            matches = re.finditer(entity, text)
            entity_lists.append(
                [(m[0][2], text.count(" ", 0, m.start()), text.count(" ", 0, m.end())) for m in matches]
            )
            total = scores[range(len(tags)), tags].sum() + transitions[tags[:-1], tags[1:]].sum()
            totals.append(total if start is None else total + start[tags[0]] + end[tags[-1]])
    order = np.argsort(totals)[::-1]
    return [entity_lists[index] for index in order], softmax(totals)[order]


def sum_entity_probabilities(entity_lists, probabilities):
    return [sum(probabilities[[entity in entities for entities in entity_lists]]) for entity in entity_lists[0]]


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("seed", range(3))
def test_chain_ranks_exactly_the_legal_entity_lists(scheme, seed):
    names, rng = SCHEMES[scheme][0].split(), np.random.default_rng(seed)
    scores, transitions = rng.normal(size=(4, len(names))), rng.normal(size=(len(names),) * 2)
    expected, probabilities = enumerate_entity_lists(scheme, scores, transitions)
    paths = kbest.tagging.build_chain(names, transitions).decode(scores, 10**4)
    assert [[segment for segment in path.segments if segment[0] != "O"] for path in paths] == expected
    np.testing.assert_allclose(paths.probabilities, probabilities)
    assert paths.outputs == [tuple(label for label, _, _ in entities) for entities in expected]
    is_entity = [label != "O" for label, _, _ in paths[0].segments]
    np.testing.assert_allclose(
        paths[0].segment_probabilities[is_entity], sum_entity_probabilities(expected, probabilities)
    )


@pytest.mark.parametrize("tag_names", [{2: "I", 0: "O", 1: "B"}, {"0": "O", "1": "B", "2": "I"}, ("O", "B", "I")])
def test_untyped_tags_are_read_from_a_list_or_id2label(tag_names):
    best = kbest.tagging.build_chain(tag_names).decode(9 * np.eye(3)[[1, 1, 2, 0]])[0]
    assert best.segments == [("entity", 0, 1), ("entity", 1, 3), ("O", 3, 4)]


@pytest.mark.parametrize(
    ("tag_names", "message"),
    [
        (["O", "PER"], r"tag_names\[1\] is 'PER'"),
        (["O", "B-O"], r"tag_names\[1\] is 'B-O'"),
        (["O", 3], r"tag_names\[1\] is 3"),
        (["O", "B-x", "I-y"], "'I-y', but no tag begins"),
        (["O", "B-x", "E-x", "B-y"], "'B-y', but no tag ends"),
        ({"O": 0, "B": 1}, "no key 0"),
        (["O", "B-x", "B-x"], "'B-x'"),
        ([], "empty"),
    ],
)
def test_invalid_tag_names_are_rejected(tag_names, message):
    with pytest.raises(ValueError, match=message):
        kbest.tagging.build_chain(tag_names)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("batch_first", [False, True])
def test_crf_decodes_entities_at_the_callers_positions(scheme, batch_first):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    names = SCHEMES[scheme][0].split()
    crf = pickle.loads(pickle.dumps(kbest.torch.CRF.from_tag_names(names, batch_first).double()))
    emissions = 2 * torch.randn(4, 6, len(names), dtype=torch.float64)
    mask = torch.tensor([[0, 1, 1, 0, 1, 1], [0] * 6, [1, 1, 1, 0, 0, 0], [1, 0, 1, 1, 0, 1]]).bool()
    actual = crf.decode_entities(*(tensor if batch_first else tensor.transpose(0, 1) for tensor in (emissions, mask)))

    assert actual[1] == [] and sum(map(len, actual)) >= 3
    parameters = [tensor.detach().numpy() for tensor in (crf.transitions, crf.start_transitions, crf.end_transitions)]
    for index in 0, 2, 3:
        positions = np.flatnonzero(mask[index])
        expected, probabilities = enumerate_entity_lists(scheme, emissions[index, positions].numpy(), *parameters)
        spans = [(label, positions[start], positions[stop - 1] + 1) for label, start, stop in expected[0]]
        assert [entity[:3] for entity in actual[index]] == spans
        np.testing.assert_allclose(
            [entity[3] for entity in actual[index]], sum_entity_probabilities(expected, probabilities)
        )


def test_crf_without_tag_names_rejects_decode_entities():
    torch = pytest.importorskip("torch")
    with pytest.raises(ValueError, match="from_tag_names"):
        kbest.torch.CRF(3).decode_entities(torch.zeros(2, 1, 3))
