"""A CRF's constraints survive every way of saving and loading it."""

import copy
import io
import pickle
from pathlib import Path

import numpy as np
import pytest

torch = pytest.importorskip("torch", reason="kbest.torch needs PyTorch")
CRF = pytest.importorskip("kbest.torch").CRF

ALLOWED = np.triu(np.ones((9, 9), bool))
EMISSIONS = 3 * torch.randn(20, 4, 9, generator=torch.Generator().manual_seed(0))


def assert_equivalent(loaded, saved):
    tags = loaded.decode(EMISSIONS)
    assert tags == saved.decode(EMISSIONS)
    assert all(row == sorted(row) for row in tags)
    torch.testing.assert_close(loaded.marginals(EMISSIONS), saved.marginals(EMISSIONS))


def get_parameters(module):
    """Return a checkpoint without constraints, as pytorch-crf and kbest 0.3 write."""
    return {name: value.detach() for name, value in module.named_parameters()}


@pytest.mark.parametrize("allowed", [None, ALLOWED.T])
def test_state_dict_restores_constraints(allowed):
    saved, loaded, file = CRF(9, allowed=ALLOWED, allowed_first=ALLOWED[2]), CRF(9, allowed=allowed), io.BytesIO()
    torch.save(saved.state_dict(), file)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_equivalent(loaded, saved)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("has_constraints", [False, True])
def test_constraints_survive_initialization_on_the_meta_device(has_constraints, assign):
    saved = CRF(9, allowed=ALLOWED)
    with torch.device("meta"):
        loaded = CRF(9, allowed=torch.ones(9, 9).triu() if has_constraints else ALLOWED)
    if not assign:
        loaded.to_empty(device="cpu")
    state_dict = saved.state_dict() if has_constraints else get_parameters(saved)
    loaded.load_state_dict(state_dict, assign=assign)
    assert_equivalent(loaded, saved)
    assert ("allowed" in state_dict) == has_constraints


def test_meta_constraint_that_no_checkpoint_sets_raises():
    with torch.device("meta"):
        crf = CRF(9, allowed=torch.ones(9, 9).triu())
    crf.to_empty(device="cpu").load_state_dict(CRF(9).state_dict())
    with pytest.raises(ValueError, match="allowed has no values"):
        crf.decode(EMISSIONS)


@pytest.mark.parametrize("has_constraints", [False, True])
def test_constraints_survive_from_pretrained(tmp_path, has_constraints):
    transformers = pytest.importorskip("transformers", reason="needs transformers")

    class Tagger(transformers.PreTrainedModel):
        config_class = transformers.PreTrainedConfig

        def __init__(self, config):
            super().__init__(config)
            self.crf = CRF(9, allowed=torch.ones(9, 9).triu() if has_constraints else ALLOWED)
            self.post_init()

    saved = Tagger(transformers.PreTrainedConfig())
    saved.save_pretrained(tmp_path, state_dict=None if has_constraints else get_parameters(saved))
    assert_equivalent(Tagger.from_pretrained(tmp_path).crf, saved.crf)


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda crf: pickle.loads(pickle.dumps(crf))])
def test_copy_has_the_constraints(clone):
    crf = CRF(9, allowed=ALLOWED)
    loaded = clone(crf)
    assert_equivalent(loaded, crf)
    assert loaded.to_empty(device="cpu").allowed.tolist() == ALLOWED.tolist()
    assert type(crf.transitions * crf.allowed) is torch.Tensor


def test_released_pickle_and_state_dict_load():
    pickles = pickle.loads((Path(__file__).parents[1] / "data" / "pickles-0.3.1.pickle").read_bytes())
    crf, emissions, tags, state_dict = pickle.loads(pickles["crf"])
    assert crf.decode(emissions) == tags
    for loaded, checkpoint in (CRF(3, allowed=ALLOWED[:3, :3]), state_dict), (CRF(3), crf.state_dict()):
        loaded.load_state_dict(checkpoint)
        assert loaded.decode(emissions) == tags
