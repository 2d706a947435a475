import math

import numpy as np
import pytest

import kbest
from kbest.fitting.cross_validation import assign_folds

COIN = kbest.HMM([[1]], [[0.5, 0.5]], alphabet="HT")


def test_folds_are_balanced_and_seeded():
    folds = assign_folds(23, 5, seed=1)
    assert sorted(np.bincount(folds)) == [4, 4, 5, 5, 5]
    assert folds.tolist() == assign_folds(23, 5, seed=1).tolist() != assign_folds(23, 5, seed=2).tolist()


def test_group_members_share_a_fold():
    groups = list("abacadabaeaf")
    folds = assign_folds(len(groups), 2, groups=groups)
    assert len(set(zip(groups, folds, strict=True))) == len(set(groups))
    assert np.bincount(folds).tolist() == [6, 6]
    assert assign_folds(4, "leave_one_out", groups=list("xyxz")).tolist() == [0, 1, 0, 2]


def test_leave_one_out_excludes_scored_input_from_training():
    result = kbest.cross_validate(COIN, ["HH", "HT", "TTT"], folds="leave_one_out", weights=[1, 2, 1])
    expected = [2 * math.log(2 / 7), math.log(2 / 5 * 3 / 5), 3 * math.log(2 / 6)]
    assert result.scores == pytest.approx(expected)
    assert result.mean == pytest.approx(np.average(expected, weights=[1, 2, 1]))
    assert len(result.fits) == 3


def test_held_out_group_is_excluded_from_training():
    xs = ["H", "H", "T", "T"]
    assert kbest.cross_validate(COIN, xs, folds=4).scores == pytest.approx(math.log(1 / 3))
    assert kbest.cross_validate(COIN, xs, folds=2, groups=list("aabb")).scores == pytest.approx(math.log(1e-9))
    assert np.isneginf(kbest.cross_validate(COIN, xs, folds=2, groups=list("aabb"), pseudocount=0).scores).all()


def test_labelled_scores_are_joint_conditional_or_custom():
    hmm = kbest.HMM(np.full((2, 2), 0.5), [[0.7, 0.3], [0.4, 0.6]], alphabet="HT", labels="pq")
    xs, labellings = ["HHT", "THT", "HTT", "TTH"], ["ppq", "qpq", "pqp", "qqp"]
    options = {"labellings": labellings, "folds": 2, "pseudocount": 1}
    for method, marginal_coefficient in [("baum_welch", 0), ("conditional", 1)]:
        result = kbest.cross_validate(hmm, xs, method=method, **options)
        for x, labelling, fold, score in zip(xs, labellings, result.folds, result.scores, strict=True):
            model = result.fits[fold].model
            joint = model.labelling_log_likelihood(x, labelling)
            assert score == pytest.approx(joint - marginal_coefficient * model.log_likelihood(x))
    custom = kbest.cross_validate(hmm, xs, score=lambda _, x, labels: x.count("H") + labels.index("q"), **options)
    assert custom.scores.tolist() == [4, 1, 2, 1]


def test_errors_report_original_input_index():
    heads = kbest.HMM([[1]], [[1, 0]], alphabet="HT")
    with pytest.raises(kbest.NoPathError) as caught:
        kbest.cross_validate(heads, ["H", "H", "HT"], folds="leave_one_out")
    assert caught.value.index == 2
    with pytest.raises(ValueError, match=r"input 0: .*'x'"):
        kbest.cross_validate(COIN, ["x", "H", "HT"], folds="leave_one_out")


@pytest.mark.parametrize("options", [{"folds": 1}, {"folds": 4}, {"folds": "all"}, {"groups": [1, 1, 1]}])
def test_invalid_fold_count_raises_value_error(options):
    with pytest.raises(ValueError, match=r"3 inputs|1 groups"):
        kbest.cross_validate(COIN, ["H", "T", "H"], **options)


def test_chain_raises_type_error():
    with pytest.raises(TypeError, match="only an HMM"):
        kbest.cross_validate(kbest.Chain(np.zeros((2, 2))), np.zeros((5, 3, 2)))
