"""The CRF layer against pytorch-crf, enumeration and finite differences."""

import copy
import gzip
import itertools
import subprocess
import sys

import numpy as np
import pytest

import kbest

torch = pytest.importorskip("torch", reason="kbest.torch needs PyTorch")
CRF = pytest.importorskip("kbest.torch").CRF
assert_close = torch.testing.assert_close
pytestmark = pytest.mark.filterwarnings("ignore:where received a uint8")

ALLOWED = [[True, True, False], [True, True, True], [True, False, True]]
CONSTRAINTS = {"allowed": ALLOWED, "allowed_first": [True, True, False], "allowed_last": [False, True, True]}
SPARSE_MASK = torch.tensor([[1, 1, 1, 1, 1], [0, 1, 0, 1, 1], [1, 0, 0, 1, 0], [0, 0, 1, 0, 0]], dtype=torch.bool)


@pytest.fixture
def baseline_class():
    return pytest.importorskip("torchcrf", reason="needs pytorch-crf to compare with").CRF


@pytest.fixture(autouse=True)
def random_seed():
    torch.manual_seed(0)


def create_layer(m=3, batch_first=True, **options):
    crf = CRF(m, batch_first, **options).double()
    for parameter in crf.parameters():
        torch.nn.init.normal_(parameter)
    return crf


def create_inputs(batch=4, n=5, m=3):
    mask = torch.arange(n) < torch.randint(1, n + 1, (batch, 1))
    return torch.randn(batch, n, m, dtype=torch.double), torch.randint(m, (batch, n)), mask


def compute_gradients(crf, emissions, *arguments, output_gradient=None, **options):
    emissions = emissions.clone().requires_grad_()
    value = crf(emissions, *arguments, **options)
    output_gradient = torch.ones_like(value) if output_gradient is None else output_gradient
    return value, *torch.autograd.grad(value, [emissions, *crf.parameters()], output_gradient)


def enumerate_paths(crf, rows):
    """Return {tags: score} for all allowed tag sequences."""
    scores = {}
    for tags in itertools.product(range(crf.num_tags), repeat=len(rows)):
        pairs = list(itertools.pairwise(tags))
        if crf.allowed_first[tags[0]] and crf.allowed_last[tags[-1]] and all(crf.allowed[pair] for pair in pairs):
            ends = crf.start_transitions[tags[0]] + crf.end_transitions[tags[-1]]
            scores[tags] = (ends + rows[range(len(rows)), tags].sum() + sum(crf.transitions[p] for p in pairs)).item()
    return scores


def test_importing_kbest_does_not_import_pytorch():
    subprocess.run([sys.executable, "-c", "import sys, kbest; assert 'torch' not in sys.modules"], check=True)


def test_same_seed_gives_the_state_dict_of_pytorch_crf(baseline_class):
    crf = CRF(3)
    torch.manual_seed(0)
    baseline = baseline_class(3)
    assert list(crf.state_dict()) == list(baseline.state_dict())
    assert_close(crf.state_dict(), baseline.state_dict(), rtol=0, atol=0)
    assert repr(crf) == repr(baseline)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean", "token_mean"])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("mask_type", [None, torch.bool, torch.uint8])
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 1, 4), (11, 9, 5), (5, 20, 49)])
def test_loss_gradients_and_tags_match_pytorch_crf(baseline_class, shape, mask_type, batch_first, reduction):
    crf, baseline = create_layer(shape[2], batch_first), baseline_class(shape[2], batch_first).double()
    baseline.load_state_dict(crf.state_dict())
    emissions, tags, mask = (
        tensors if batch_first else tensors.transpose(0, 1).contiguous() for tensors in create_inputs(*shape)
    )
    mask = mask.to(mask_type) if mask_type else None
    output_gradient = torch.randn(shape[:1] if reduction == "none" else (), dtype=torch.double)
    actual = compute_gradients(crf, emissions, tags, mask, reduction, output_gradient=output_gradient)
    baseline_value = baseline(emissions.requires_grad_(), tags, mask, reduction)
    expected = torch.autograd.grad(
        baseline_value, [emissions, *baseline.parameters()], output_gradient, materialize_grads=True
    )
    assert_close(actual, (baseline_value, *expected), rtol=1e-9, atol=1e-9)
    assert crf.decode(emissions, mask) == baseline.decode(emissions, mask)
    with torch.no_grad():
        assert_close(crf(emissions, tags, mask, reduction), baseline_value, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("batch_first", [False, True])
def test_masks_constraints_and_unknown_tags_match_enumeration(batch_first):
    crf, emissions = create_layer(3, batch_first, **CONSTRAINTS), create_inputs()[0]
    partial_tags = torch.tensor([[0, -1, -100, 1, -1], [7, -1, 7, 1, -1], [-1, 7, 7, -1, 7], [7, 7, 1, 7, 7]])

    def swap_layout(tensor):
        return tensor if batch_first else tensor.transpose(0, 1)

    scores, mask = swap_layout(emissions), swap_layout(SPARSE_MASK)
    likelihoods = crf(scores, swap_layout(partial_tags), mask, "none")
    for tags in (None, swap_layout(partial_tags)):
        top, marginals = crf.topk(scores, 20, mask, tags=tags), swap_layout(crf.marginals(scores, mask, tags=tags))
        assert top.tags.dtype == torch.int64
        assert (top.tags[:, ~mask] == -1).all() and not marginals[~SPARSE_MASK].any()
        for i, row_mask in enumerate(SPARSE_MASK):
            paths = all_paths = enumerate_paths(crf, emissions[i, row_mask])
            if tags is not None:
                row_tags = partial_tags[i, row_mask].tolist()
                paths = {
                    p: s for p, s in all_paths.items() if all(b < 0 or a == b for a, b in zip(p, row_tags, strict=True))
                }
            total = np.logaddexp.reduce(list(paths.values()))
            if tags is not None:
                assert likelihoods[i].item() == pytest.approx(total - np.logaddexp.reduce(list(all_paths.values())))
            best = sorted(paths, key=paths.get, reverse=True)[:20]
            missing_count = len(top.tags) - len(best)
            assert crf.decode(scores, mask, tags=tags)[i] == list(best[0])
            rows = [tuple(swap_layout(row)[i, row_mask].tolist()) for row in top.tags]
            assert rows == best + [(-1,) * len(best[0])] * missing_count
            expected = np.array([paths[path] for path in best] + [-np.inf] * missing_count)
            np.testing.assert_allclose(top.scores[:, i], expected)
            np.testing.assert_allclose(top.log_probabilities[:, i], expected - total, atol=1e-12)
            posteriors = sum(np.exp(score - total) * np.eye(3)[list(path)] for path, score in paths.items())
            np.testing.assert_allclose(marginals[i, row_mask], posteriors, atol=1e-12)


@pytest.mark.parametrize("tag_type", ["known", "unknown", "candidates"])
def test_gradients_match_finite_differences(tag_type):
    crf, emissions = create_layer(**CONSTRAINTS), create_inputs()[0].requires_grad_()
    tags = crf.topk(torch.randn_like(emissions), 1, SPARSE_MASK).tags[0]
    if tag_type == "unknown":
        tags[:, 1::2] = -1
    if tag_type == "candidates":
        tags = (tags[..., None] == torch.arange(3)) | (torch.rand(emissions.shape) < 0.4)
    signs = torch.tensor([1.5, -2, 0, 0.3])

    def compute_values(emissions, *_):
        log_likelihoods = crf(emissions, tags, SPARSE_MASK, "none")
        return log_likelihoods, (log_likelihoods * signs).sum(), -crf(emissions, tags, SPARSE_MASK, "token_mean")

    assert torch.autograd.gradcheck(compute_values, (emissions, *crf.parameters()), fast_mode=True)


@pytest.mark.parametrize("masked_value", [float("nan"), float("inf"), -float("inf"), 3e38])
@pytest.mark.parametrize("mask", [SPARSE_MASK, SPARSE_MASK.sort(descending=True).values], ids=["sparse", "padding"])
def test_masked_values_do_not_affect_results(mask, masked_value):
    crf, (emissions, tags, _) = create_layer(), create_inputs()
    corrupt_scores, corrupt_tags = emissions.masked_fill(~mask[..., None], masked_value), tags.masked_fill(~mask, 999)
    assert_close(
        compute_gradients(crf, corrupt_scores, corrupt_tags, mask), compute_gradients(crf, emissions, tags, mask)
    )
    assert_close(crf.topk(corrupt_scores, 3, mask), crf.topk(emissions, 3, mask))
    assert_close(crf.marginals(corrupt_scores, mask), crf.marginals(emissions, mask))


@pytest.mark.parametrize("mask_value", [-1e4, -1e9, -1e30, torch.finfo(torch.float32).min])
def test_large_negative_scores_act_as_negative_infinity(mask_value):
    crf, (emissions, tags, mask) = create_layer(5), create_inputs(9, 12, 5)
    tags[tags == 4] = 0
    is_forbidden = (torch.rand(emissions.shape) < 0.4) & (tags[..., None] != torch.arange(5))
    results = []
    for value in (mask_value, -float("inf")):
        crf.transitions.data[0, 4] = crf.start_transitions.data[4] = value
        scores = emissions.masked_fill(is_forbidden, value)
        results.append(
            [compute_gradients(crf, scores, tags, mask), crf.topk(scores, 1, mask), crf.marginals(scores, mask)]
        )
    assert_close(*results)


@pytest.mark.parametrize("mask_value", [-1e9, torch.finfo(torch.float32).min])
def test_constant_large_negative_row_only_offsets_scores(mask_value):
    crf, (emissions, tags, _) = create_layer(), create_inputs()
    zero_rows, masked_rows = (emissions.index_fill(1, torch.tensor([1, 4]), value) for value in (0, mask_value))
    assert_close(compute_gradients(crf, masked_rows, tags), compute_gradients(crf, zero_rows, tags))
    assert_close(crf.topk(masked_rows, 4)[::2], crf.topk(zero_rows, 4)[::2])
    assert_close(crf.topk(masked_rows, 4).scores, crf.topk(zero_rows, 4).scores + 2 * mask_value)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("parameter_dtype", [torch.bfloat16, torch.float32])
def test_results_have_the_promoted_dtype(dtype, parameter_dtype):
    crf, (emissions, tags, mask) = create_layer().to(parameter_dtype), create_inputs()
    emissions, promoted = emissions.to(dtype), torch.promote_types(dtype, parameter_dtype)
    actual = compute_gradients(crf, emissions, tags.to(torch.uint8), mask.long())
    exact = compute_gradients(copy.deepcopy(crf).double(), emissions.double(), tags, mask)
    assert [tensor.dtype for tensor in actual] == [promoted, dtype, *[parameter_dtype] * 3]
    assert_close(actual, [tensor.to(other) for tensor, other in zip(exact, actual, strict=True)])
    assert crf.marginals(emissions).dtype == crf.topk(emissions, 2).scores.dtype == promoted


def test_half_precision_emissions_do_not_limit_the_range_or_precision_of_results():
    crf = CRF(64, batch_first=True)
    for parameter in crf.parameters():
        torch.nn.init.zeros_(parameter)
    value = crf(torch.zeros(32, 512, 64, dtype=torch.float16), torch.zeros(32, 512, dtype=torch.long))
    assert value.item() == pytest.approx(-32 * 512 * np.log(64))
    crf.reset_parameters()
    assert len(crf.topk(torch.randn(1, 100, 64).bfloat16(), 10).scores.unique()) == 10


def test_topk_returns_all_paths_when_k_exceeds_their_count():
    top = create_layer().topk(torch.zeros(2, 3, 3), 10**12)
    assert top.tags.shape == (27, 2, 3)
    assert_close(top.log_probabilities.exp().sum(0), torch.ones(2, dtype=torch.double))


def test_forward_skips_expected_counts_without_requires_grad(monkeypatch):
    monkeypatch.delattr(kbest.Chain, "expected_counts")
    crf, tensors = create_layer(), create_inputs()
    with torch.no_grad():
        value = crf(*tensors)
    assert crf.requires_grad_(False)(*tensors) == value


def test_second_derivative_raises():
    emissions, tags, _ = create_inputs()
    (gradient,) = torch.autograd.grad(create_layer()(emissions.requires_grad_(), tags), emissions, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        (gradient.square().sum() + emissions.sum()).backward()


def test_torch_func_matches_autograd():
    crf, (emissions, tags, _) = create_layer(), create_inputs()

    def compute_value(scores, parameters, reduction="sum"):
        return torch.func.functional_call(crf, parameters, (scores, tags + 0, SPARSE_MASK.clone(), reduction))

    parameters = {name: value.detach() for name, value in crf.named_parameters()}
    score_gradient, parameter_gradients = torch.func.grad(compute_value, (0, 1))(emissions, parameters)
    assert_close(
        (score_gradient, *parameter_gradients.values()), compute_gradients(crf, emissions, tags, SPARSE_MASK)[1:]
    )
    expected = torch.autograd.functional.jacobian(lambda scores: crf(scores, tags, SPARSE_MASK, "none"), emissions)
    assert_close(torch.func.jacrev(compute_value)(emissions, parameters, "none"), expected)


@pytest.mark.parametrize("method", ["forward", "topk", "marginals"])
def test_forward_mode_raises(method):
    crf, (emissions, tags, _) = create_layer().requires_grad_(False), create_inputs()
    arguments = {"forward": [tags], "topk": [2]}.get(method, [])
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        getattr(crf, method)(torch.autograd.forward_ad.make_dual(emissions, emissions.clone()), *arguments)


@pytest.mark.parametrize("unknown_tags", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("nonempty_rows", [[1, 3], []])
def test_fully_masked_sequence_is_empty(nonempty_rows, batch_first, unknown_tags):
    crf, (emissions, tags, _) = create_layer(3, batch_first), create_inputs()
    tags[:, 3] = -1 if unknown_tags else 0
    is_nonempty = torch.isin(torch.arange(4), torch.tensor(nonempty_rows, dtype=torch.long))
    mask, output_gradient = SPARSE_MASK & is_nonempty[:, None], torch.randn(4, dtype=torch.double)
    scores, tags, mask, full_mask = (
        x if batch_first else x.transpose(0, 1) for x in (emissions, tags, mask, SPARSE_MASK)
    )
    value, *gradients = compute_gradients(crf, scores, tags, mask, "none", output_gradient=output_gradient)
    full_value, *expected = compute_gradients(
        crf, scores, tags, full_mask, "none", output_gradient=output_gradient * is_nonempty
    )
    assert_close((value, *gradients), (full_value * is_nonempty, *expected))
    assert_close(crf(scores, tags, mask, "mean"), value.mean())
    assert_close(crf(scores, tags, mask, "token_mean"), value.sum() / mask.sum().clamp(min=1))
    full_paths = crf.decode(scores, full_mask)
    assert crf.decode(scores, mask) == [path if i in nonempty_rows else [] for i, path in enumerate(full_paths)]
    assert_close(crf.marginals(scores, mask), crf.marginals(scores, full_mask) * mask[..., None])
    top, full_top = crf.topk(scores, 2, mask), crf.topk(scores, 2, full_mask)
    assert_close(top.tags, full_top.tags.masked_fill(~mask, -1)[: len(top.tags)])
    for actual, full in zip(top[1:], full_top[1:], strict=True):
        assert_close(actual, full.where(is_nonempty, torch.tensor([[0], [-np.inf]]))[: len(top.tags)])


@pytest.mark.parametrize("value", [np.inf, np.nan, -np.inf, 3e38])
@pytest.mark.parametrize("tag_slice", [slice(1), slice(3)], ids=["one tag", "all tags"])
def test_overflowed_emissions_make_the_loss_scaler_skip_the_step(value, tag_slice):
    crf, (emissions, tags, _) = create_layer(allowed=ALLOWED).float(), create_inputs()
    emissions, tags = emissions.float(), torch.zeros_like(tags)
    expected = crf(emissions, tags, SPARSE_MASK, "none")
    emissions[1, 3, tag_slice] = value
    actual = crf(emissions, tags, SPARSE_MASK, "none")
    assert not actual[1].isfinite()
    assert_close(actual[[0, 2, 3]], expected[[0, 2, 3]])
    scaler, transitions = torch.amp.GradScaler("cpu", init_scale=4), crf.transitions.detach().clone()
    scaler.scale(-actual.sum()).backward()
    scaler.step(torch.optim.SGD(crf.parameters(), lr=1))
    scaler.update()
    assert scaler.get_scale() == 2
    assert torch.equal(crf.transitions, transitions)


def test_forward_raises_if_the_constraints_allow_no_path():
    crf = create_layer(2, allowed_first=[True, False], allowed_last=[False, True])
    with pytest.raises(kbest.NoPathError, match=r"input 1: .* position 2"):
        crf(torch.zeros(2, 3, 2), torch.zeros(2, 3, dtype=torch.long), torch.tensor([[0, 0, 0], [0, 0, 1]]))


def test_backward_is_repeatable_after_a_parameter_update():
    crf, tensors = create_layer(), create_inputs()
    value = crf(*tensors)
    first = torch.autograd.grad(value, crf.transitions, retain_graph=True)
    crf.transitions.data += torch.randn(3, 3)
    assert crf(*tensors) != value
    assert_close(torch.autograd.grad(value, crf.transitions), first)


@pytest.mark.parametrize("output_gradient", [[float("inf")] * 4, [1, float("nan"), 1, 1]])
def test_non_finite_output_gradient_propagates(output_gradient):
    actual = compute_gradients(
        create_layer(), *create_inputs(), "none", output_gradient=torch.tensor(output_gradient, dtype=torch.double)
    )
    assert not any(gradient.isfinite().all() for gradient in actual[1:])


def test_forbidden_tags_score_negative_infinity_and_backward_reports_the_position():
    crf, emissions = create_layer(allowed=ALLOWED), create_inputs()[0]
    tags = torch.zeros(4, 5, dtype=torch.long)
    tags[1, 3] = 2
    log_likelihoods = crf(emissions, tags, SPARSE_MASK, "none")
    assert log_likelihoods.isinf().tolist() == [False, True, False, False]
    with pytest.raises(kbest.InvalidInputError, match="input 1: tags have zero probability at position 3"):
        log_likelihoods.sum().backward(retain_graph=True)
    log_likelihoods[log_likelihoods.isfinite()].sum().backward()
    others = [0, 2, 3]
    assert_close(crf.transitions.grad, compute_gradients(crf, emissions[others], tags[others], SPARSE_MASK[others])[-1])


@pytest.mark.parametrize("method", ["decode", "topk", "marginals"])
def test_errors_report_unpacked_positions(method):
    crf, emissions = create_layer(), create_inputs()[0]
    arguments, mask = [2] if method == "topk" else [], SPARSE_MASK.index_fill(0, torch.tensor(0), False)
    emissions[1, 3] = -float("inf")
    with pytest.raises(kbest.NoPathError, match=r"input 1: .* position 3"):
        getattr(crf, method)(emissions, *arguments, mask)
    emissions[1, 3, 2] = float("nan")
    with pytest.raises(kbest.InvalidInputError, match=r"emissions\[1, 3, 2\] is NaN") as caught:
        getattr(crf, method)(emissions, *arguments, mask)
    assert (caught.value.index, caught.value.position) == (1, 3)


def test_invalid_arguments_raise_value_error():
    crf, (emissions, tags, mask) = create_layer(), create_inputs()
    for message, call in {
        "invalid number of tags: 0": lambda: CRF(0),
        r"allowed must have shape \(3, 3\)": lambda: CRF(3, allowed=[True] * 3),
        r"allowed\[0, 0\] is -inf": lambda: CRF(1, allowed=[[-np.inf]]),
        "dimension of 3, got 2": lambda: crf.decode(emissions[0]),
        "last dimension of emissions is 3, got 2": lambda: crf.decode(emissions[..., :2]),
        "must be a non-empty floating-point tensor": lambda: crf.decode(emissions[:0]),
        r"emissions and tags must match, got \(4, 5\) and \(5, 4\)": lambda: crf(emissions, tags.T),
        "emissions and mask must match": lambda: crf(emissions, tags, mask.T),
        r"mask\[0, 0\] is 0.5": lambda: crf(emissions, tags, mask / 2),
        r"tags\[0, 0\] is 3": lambda: crf(emissions, torch.full_like(tags, 3)),
        "tags must be integers": lambda: crf(emissions, tags.float()),
        "invalid reduction: max": lambda: crf(emissions, tags, reduction="max"),
        "k must be at least 1": lambda: crf.topk(emissions, 0),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_trained_tagger_accuracy_matches_pytorch_crf(baseline_class, shared_data):
    with gzip.open(shared_data / "tagging" / "ewt-dev.conllu.gz", "rt", encoding="utf-8") as file:
        blocks = [[line.split("\t") for line in block.splitlines()] for block in file.read().split("\n\n")]
    sentences = [[(row[1].lower(), row[3]) for row in rows if row[0].isdigit()] for rows in blocks]
    sentences = [sentence for sentence in sentences if 0 < len(sentence) <= 15]
    features, names = {}, {}
    words, tags = torch.zeros(len(sentences), 15, 2, dtype=torch.long), torch.full((len(sentences), 15), -1)
    for i, sentence in enumerate(sentences):
        keys = [[features.setdefault(key, len(features)) for key in (word, f"-{word[-2:]}")] for word, _ in sentence]
        words[i, : len(sentence)] = torch.tensor(keys)
        tags[i, : len(sentence)] = torch.tensor([names.setdefault(tag, len(names)) for _, tag in sentence])
    order = torch.randperm(len(sentences))
    held_out, training = order[:300], order[300:]

    def measure_accuracy(crf_class):
        torch.manual_seed(0)
        crf, table = crf_class(len(names), batch_first=True), torch.zeros(len(features), len(names), requires_grad=True)
        for rows in training.split(32) * 2:
            loss = -crf(table[words[rows]].sum(2), tags[rows], tags[rows] >= 0, "mean")
            parameters = [table, *crf.parameters()]
            for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
                parameter.data -= (10 if parameter is table else 0.5) * gradient
        row_mask = tags[held_out] >= 0
        actual = itertools.chain(*crf.decode(table[words[held_out]].sum(2), row_mask))
        return (torch.tensor(list(actual)) == tags[held_out][row_mask]).float().mean().item()

    accuracy = measure_accuracy(CRF)
    assert accuracy > 0.75
    assert accuracy == pytest.approx(measure_accuracy(baseline_class), abs=0.002)


def test_layer_runs_under_torch_compile():
    crf, (emissions, tags, mask) = create_layer(), create_inputs()

    def run_step(scores):
        return crf(2 * scores, tags, mask), crf.marginals(scores), crf.topk(scores, 2), crf.decode(scores)

    assert_close(torch.compile(run_step, backend="eager")(emissions), run_step(emissions))
