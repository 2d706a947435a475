"""The timed kbest operations, through its public interface. Imports are minimal, since subprocesses load this."""

import pickle
import tempfile
from itertools import islice

import numpy as np

import kbest
import kbest.models.chain  # `import kbest` alone would leave this to the first timed call
import kbest.models.hmm


def run_viterbi(model, xs):
    return [model.decode(x).states for x in xs]


def run_viterbi_batch(model, xs, threads=1):
    return [paths.states for paths in model.decode_batch(xs, threads=threads)]


def run_best_paths(model, xs, threads=1):
    """For inputs of one length."""
    return model.best_paths(xs, threads=threads).states.reshape(len(xs), -1)


def decode_k_best(model, xs, k, method="lazy", **options):
    """Return the scores, after building the (k, n) array of states where the method has one."""
    scores = []
    for x in xs:
        paths = model.decode(x, k, method=method, **options)
        if method != "no_backtrack":
            _ = paths.states
        scores.append(paths.scores)
    return scores


def decode_scores(model, xs, k, method="lazy"):
    return [model.decode(x, k, method=method).scores for x in xs]


def decode_differences(model, xs, k):
    return [[(path.score, path.differences) for path in model.decode(x, k)] for x in xs]


def decode_per_segment(model, xs):
    """Return the number of results for each input."""
    return [len(model.decode_per_segment(x, 10)) for x in xs]


def summarize_segments(model, xs):
    """Return the number of rows for each input."""
    return [len(model.decode(x)[0].summarize_segments()["label"]) for x in xs]


def run_forward(model, xs):
    if len(xs) == 1:
        return [model.log_likelihood(xs[0])]
    return model.log_likelihood_batch(xs, threads=1)


def run_posteriors(model, xs):
    return [model.posteriors(xs[0])] if len(xs) == 1 else model.posteriors_batch(xs, threads=1)


def run_baum_welch(model, xs, method="baum_welch"):
    return model.fit(xs, method=method, max_iterations=1, threads=1).model


def run_stream(model, xs, k=1, chunk=1 << 16):
    for x in xs:
        decoder = model.stream(k)
        for start in range(0, len(x), chunk):
            decoder.push(x[start : start + chunk])
        best = decoder.finish().scores[0]
    return best


def compute_rescoring_error(result, model, xs, k):
    """Return the absolute error of the best score, by rescoring its path in extended precision."""
    states, m, step = model.decode(xs[0])[0].states, model.n_states, 1 << 20
    transition_counts, emitted = np.zeros(m * m, np.int64), np.zeros(m * 256, np.int64)
    for start in range(0, len(states), step):
        chunk_states = states[start : start + step + 1]
        transition_counts += np.bincount(chunk_states[:-1] * m + chunk_states[1:], minlength=m * m)
        symbols = np.frombuffer(xs[0][start : start + step], np.uint8)
        emitted += np.bincount(chunk_states[:step] * 256 + symbols, minlength=m * 256)
    total = np.log(np.longdouble(model.start[states[0]]))
    for edge in np.flatnonzero(transition_counts):
        total += transition_counts[edge] * np.log(np.longdouble(model.transitions.flat[edge]))
    for cell in np.flatnonzero(emitted):
        state, symbol = divmod(cell, 256)
        total += emitted[cell] * np.log(np.longdouble(get_symbol_emissions(model, chr(symbol).upper())[state]))
    return float(abs(total - result[0][0]))


def get_symbol_emissions(model, symbol):
    alphabet = model.alphabet
    members = alphabet.ambiguity.get(symbol, symbol)
    return model.emissions[:, [alphabet.symbols.index(member) for member in members]].sum(axis=1)


def return_result(result, *_):
    return result


# Every method, on one input of a model with the labels "a" and "b".
METHODS = {
    "decode": lambda model, x: model.decode(x).scores,
    "iter_paths": lambda model, x: [path.score for path in islice(model.iter_paths(x), 100)],
    "within": lambda model, x: model.decode(x, 100, within=1.0).scores,
    "labellings": lambda model, x: model.decode(x, 10, distinct="labelling").scores,
    "tree": lambda model, x: decode_k_best(model, [x], 4, "tree")[0],
    "matrix": lambda model, x: decode_k_best(model, [x], 4, "matrix")[0],
    "no_backtrack": lambda model, x: decode_k_best(model, [x], 4, "no_backtrack")[0],
    "stream": lambda model, x: [run_stream(model, [x])],
    "results": lambda model, x: max((p.score, p.segments, p.differences, p.probability) for p in model.decode(x, 3)),
    "pickle": lambda model, x: pickle.loads(pickle.dumps(model.decode(x, 3))).scores,
    "constraints": lambda model, x: model.decode(x, constraints={range(len(x) // 2): "a"}).scores,
    "log_likelihood": lambda model, x: model.log_likelihood(x),
    "labelling_log_likelihood": lambda model, x: model.labelling_log_likelihood(x, "a" * len(x)),
    "posteriors": lambda model, x: model.posteriors(x),
    "optimal_accuracy": lambda model, x: model.annotate(x),
    "one_best": lambda model, x: model.annotate(x, method="one_best"),
    "sample": lambda model, x: model.sample_paths(x, 10, seed=0),
    "sample_distinct": lambda model, x: model.sample_paths(x, 10, replace=False, seed=0),
    "segment_counts": lambda model, x: model.segment_counts(x, "a"),
    "count": lambda model, x: model.decode(x, count=kbest.SegmentCount("a", 1)),
    "expected_counts": lambda model, x: model.expected_counts([x], threads=1),
    "baum_welch": lambda model, x: run_baum_welch(model, [x]),
    "viterbi_training": lambda model, x: run_baum_welch(model, [x], "viterbi"),
    "generate": lambda model, x: model.generate(len(x), seed=0),
}


def run_method(model, xs, name):
    return METHODS[name](model, xs[0])


def cross_validate(model, xs):
    return kbest.cross_validate(model, xs, folds=2, max_iterations=2, pseudocount=0.1, threads=1)


def construct_hmm(model):
    return kbest.HMM(model.transitions, model.emissions, labels=model.labels).log_likelihood([0, 1])


def construct_chain_from_edges(model):
    edges = *model.edges, np.log(model.edge_probabilities)
    chain = kbest.Chain.from_edges(*edges, n_states=model.n_states, start=np.log(model.start))
    return chain.log_likelihood(np.log(model.emissions[:, :2].T))


def build_hmm(model):
    builder = kbest.ModelBuilder(kbest.PROTEIN)
    for state, emissions in enumerate(model.emissions):
        builder.add_state(f"s{state}", emissions)
        builder.add_transition(builder.START, f"s{state}", model.start[state])
    for source, target, probability in zip(*model.edges, model.edge_probabilities, strict=True):
        builder.add_transition(f"s{source}", f"s{target}", probability)
    return builder.build().log_likelihood([0, 1])


def save_and_load(model):
    with tempfile.TemporaryDirectory() as directory:
        model.save(f"{directory}/model.json")
        return kbest.load(f"{directory}/model.json").log_likelihood([0, 1])
