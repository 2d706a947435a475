"""Baseline implementations. Each `prepare_*` function does the untimed setup and returns the callable to time.

Looking up each position's emissions is left out of the peer's time, and hmmlearn's kernels are called
directly: its public methods add checks to the same kernels. All but OpenFst compute in float64.
"""

from functools import partial

import numpy as np
import pytest
import scipy.sparse
from hmmlearn import _hmmc
from jobs import get_symbol_emissions
lazy import jax
lazy import kaldifst
lazy from pyhmmer import easel, plan7


def label_peer(label):
    def set_label(function):
        function.label = label
        return function

    return set_label


def compute_log(values):
    with np.errstate(divide="ignore"):
        return np.log(values)


def get_sparse_transitions(hmm):
    return scipy.sparse.csr_array((hmm.edge_probabilities, hmm.edges), shape=(hmm.n_states,) * 2)


def build_emission_table(hmm):
    """A row for each code, ambiguous ones included."""
    rows = dict(enumerate(hmm.emissions.T))
    for symbol in hmm.alphabet.ambiguity if hmm.alphabet else ():
        rows[int(hmm.alphabet.encode(symbol)[0])] = get_symbol_emissions(hmm, symbol)
    return np.array([rows[code] for code in range(len(rows))])


def compute_emission_frames(case):
    """Each input's (n, m) emissions. No peer but OpenFst has final states, so the last row carries them."""
    table = build_emission_table(case.hmm)
    result = [table[codes] for codes in case.codes]
    if case.hmm.final is not None:
        for frame in result:
            frame[-1] *= case.hmm.final
    return result


def compute_path_scores(case, paths):
    """Paths are compared by score, since tie-breaking may differ."""
    transition_matrix = get_sparse_transitions(case.hmm)
    totals = []
    for frame, path in zip(compute_emission_frames(case), paths, strict=True):
        path = np.asarray(path, np.intp).ravel()
        steps = compute_log(transition_matrix[path[:-1], path[1:]]).sum() if len(path) > 1 else 0
        totals.append(
            compute_log(case.hmm.start[path[0]]) + steps + compute_log(frame[np.arange(len(path)), path]).sum()
        )
    return totals


def _get_parameters(case):
    return np.array(case.hmm.start), get_sparse_transitions(case.hmm).toarray()


def _prepare_m_step(case):
    """The M step, from transition counts and (positions, m) posteriors. It returns the new transitions."""
    codes = np.concatenate(case.codes)
    one_hot = scipy.sparse.csc_array((np.ones(len(codes)), codes, np.arange(len(codes) + 1)))

    def run_m_step(transition_matrix, posteriors):
        emitted = one_hot @ posteriors
        with np.errstate(invalid="ignore"):
            emitted /= emitted.sum(axis=0)
            return (transition_matrix / transition_matrix.sum(axis=1, keepdims=True))[case.hmm.edges]

    return run_m_step


@label_peer("hmmlearn")
def prepare_hmmlearn_viterbi(case):
    kernel = partial(_hmmc.viterbi, *_get_parameters(case))
    inputs = [compute_log(frame) for frame in compute_emission_frames(case)]
    return lambda: [kernel(frame)[1] for frame in inputs]


@label_peer("hmmlearn")
def prepare_hmmlearn_forward(case):
    kernel, inputs = partial(_hmmc.forward_scaling, *_get_parameters(case)), compute_emission_frames(case)
    return lambda: [kernel(frame)[0] for frame in inputs]


def _run_hmmlearn_forward_backward(start, transition_matrix, frame, counts=None):
    _, alpha, scales = _hmmc.forward_scaling(start, transition_matrix, frame)
    beta = _hmmc.backward_scaling(start, transition_matrix, frame, scales)
    if counts is not None:
        counts += _hmmc.compute_scaling_xi_sum(alpha, transition_matrix, beta, frame)
    alpha *= beta
    alpha /= scales[:, None]
    return alpha


@label_peer("hmmlearn")
def prepare_hmmlearn_posteriors(case):
    passes, inputs = partial(_run_hmmlearn_forward_backward, *_get_parameters(case)), compute_emission_frames(case)
    return lambda: [passes(frame) for frame in inputs]


@label_peer("hmmlearn")
def prepare_hmmlearn_baum_welch(case):
    start, transition_matrix = _get_parameters(case)
    inputs, reestimate = compute_emission_frames(case), _prepare_m_step(case)

    def run_em_step():
        counts = np.zeros_like(transition_matrix)
        posteriors = [_run_hmmlearn_forward_backward(start, transition_matrix, frame, counts) for frame in inputs]
        return reestimate(counts, posteriors[0] if len(posteriors) == 1 else np.concatenate(posteriors))

    return run_em_step


def compile_dynamax(case, infer_single):
    """Compile `infer_single(inference, start, transitions, log_emissions)` over a batch of one length."""
    inference = pytest.importorskip("dynamax.hidden_markov_model.inference", reason="dynamax is not installed")
    (start, transition_matrix), scores = _get_parameters(case), compute_log(np.stack(compute_emission_frames(case)))
    by_step = isinstance(case.arguments[1][0], tuple)
    if by_step:
        transition_matrix = np.stack([steps for _, steps in case.arguments[1]])

    def run_inference(start, transition_matrix, scores):
        return infer_single(
            inference, start, jax.numpy.exp(transition_matrix) if by_step else transition_matrix, scores
        )

    compiled = jax.jit(jax.vmap(run_inference, in_axes=(None, 0 if by_step else None, 0)))
    arguments = jax.device_put((start, transition_matrix, scores))
    return lambda: jax.tree.map(np.asarray, compiled(*arguments))


@label_peer("dynamax")
def prepare_dynamax_viterbi(case):
    return compile_dynamax(case, lambda module, *arguments: module.hmm_posterior_mode(*arguments))


@label_peer("dynamax")
def prepare_dynamax_forward(case):
    return compile_dynamax(case, lambda module, *arguments: module.hmm_filter(*arguments).marginal_loglik)


@label_peer("dynamax")
def prepare_dynamax_posteriors(case):
    return compile_dynamax(case, lambda module, *arguments: module.hmm_smoother(*arguments).smoothed_probs)


@label_peer("dynamax")
def prepare_dynamax_baum_welch(case):
    def infer_single(module, *arguments):
        smoothed = module.hmm_smoother(*arguments)
        return smoothed.trans_probs, smoothed.smoothed_probs

    run_e_step, reestimate = compile_dynamax(case, infer_single), _prepare_m_step(case)

    def run_em_step():
        counts, posteriors = run_e_step()
        return reestimate(counts.sum(axis=0), posteriors.reshape(-1, case.hmm.n_states))

    return run_em_step


def prepare_openfst_calls(case, k):
    """For each input, composition and the k shortest paths. FST construction and path extraction are untimed."""
    hmm, table = case.hmm, build_emission_table(case.hmm)
    starts = np.flatnonzero(hmm.start)
    sources = np.concatenate([np.zeros_like(starts), hmm.edges[0] + 1])
    targets = np.concatenate([starts, hmm.edges[1]])
    costs = -compute_log(np.concatenate([hmm.start[starts], hmm.edge_probabilities]) * table[:, targets])
    lines = [
        f"{sources[edge]} {targets[edge] + 1} {code + 1} {targets[edge] + 1} {costs[code, edge]}"
        for edge, code in np.argwhere(np.isfinite(costs.T)).tolist()
    ]
    lines += [str(state + 1) for state in range(hmm.n_states) if hmm.final is None or hmm.final[state]]
    transducer = kaldifst.compile("\n".join(lines))
    kaldifst.arcsort(transducer, "ilabel")

    def find_shortest_paths(x):
        return kaldifst.shortest_path(kaldifst.compose(x, transducer, match_side="right", connect=False), k)

    return [partial(find_shortest_paths, kaldifst.make_linear_acceptor((codes + 1).tolist())) for codes in case.codes]


def get_openfst_scores(transducer):
    paths = kaldifst.convert_nbest_to_vector(transducer)
    return sorted((-kaldifst.get_linear_symbol_sequence(path)[3].value for path in paths), reverse=True)


def prepare_hmmer_builder(alignment):
    """Return a call that builds HMMER's model of the aligned rows."""
    amino = easel.Alphabet.amino()
    rows = [easel.TextSequence(name=f"s{i}", sequence=row.decode()) for i, row in enumerate(alignment)]
    msa = easel.TextMSA(name="family", sequences=rows).digitize(amino)
    builder, background = plan7.Builder(amino), plan7.Background(amino)
    return lambda: builder.build_msa(msa, background)[0]


def prepare_hmmer_aligner(model, sequences):
    """Return a call that aligns, and one that turns its result into each residue's match column, or -1."""
    texts = [easel.TextSequence(name=f"s{i}", sequence=x.decode()) for i, x in enumerate(sequences)]
    block, aligner = easel.TextSequenceBlock(texts).digitize(model.alphabet), plan7.TraceAligner()

    def iterate_match_columns(traces):
        for row in aligner.align_traces(model, block, traces, all_consensus_cols=True).alignment:
            column_indices = np.cumsum([symbol.isupper() or symbol == "-" for symbol in row]) - 1
            yield [column_indices[i] if symbol.isupper() else -1 for i, symbol in enumerate(row) if symbol.isalpha()]

    return lambda: aligner.compute_traces(model, block), iterate_match_columns
