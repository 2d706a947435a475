"""HMMER's filters, which reject most unrelated sequences in a fraction of the time of a full score."""

import math
from typing import Any

lazy from pyhmmer import easel, plan7

from kbest.io.hmmer import build_easel_code_table, digitize_sequences, to_pyhmmer
from kbest.profile._scanning import OVERFLOWED, MsvFilter
from kbest.profile.exporting import to_hmmer_model
from kbest.profile.records import as_bytes
from kbest.profile.scoring import Scorer
from kbest.profile.strands import COMPLEMENT_TABLE, orient_sequence

MAX_FILTERED_LENGTH = 100_000  # HMMER's pipeline rejects longer sequences.
# The P-value thresholds of hmmsearch, plus 1% for the rounding of the parameters in a model file.
_P_VALUES: dict[str, Any] = {"F1": 0.0202, "F2": 1.01e-3, "F3": 1.01e-5}


class HmmerFilter:
    """Passes every sequence that `hmmsearch` would report. It is thread-safe."""

    def __init__(self, scorer: Scorer) -> None:
        model = to_hmmer_model(scorer)
        hmm = to_pyhmmer(model)
        location, slope = model.metadata["statistics"][0]
        self._min_msv_score = math.log(2) * (location - math.log(-math.log1p(-_P_VALUES["F1"])) / slope)  # in nats
        self._optimized_profile = hmm.to_profile(plan7.Background(hmm.alphabet)).to_optimized()
        self._alphabet = model.alphabet
        code_table = build_easel_code_table(model.alphabet)
        self._msv_filters = {
            "+": MsvFilter(self._optimized_profile, code_table, is_reversed=False),
            "-": MsvFilter(self._optimized_profile, COMPLEMENT_TABLE.translate(code_table), is_reversed=True),
        }

    def select_candidates(self, sequences: list[str | bytes], strands: str) -> list[int]:
        """Return the ascending indices of the valid, ungapped `sequences` that pass on any of `strands`."""
        passed, undecided = set(), []
        for strand in strands:
            msv_filter = self._msv_filters[strand]
            for index, status in msv_filter.classify_rows(sequences, self._min_msv_score, MAX_FILTERED_LENGTH):
                # Passing an overflow at once skips HMMER's domain definition for the strong hits, which is most of
                # its time on a large family.
                if status == OVERFLOWED:
                    passed.add(index)
                elif index not in passed:
                    undecided.append((index, orient_sequence(as_bytes(sequences[index]), strand)))
        targets = digitize_sequences([residues for _, residues in undecided], self._alphabet)
        names = _run_pipeline(self._optimized_profile.copy(), targets)
        return sorted(passed.union(undecided[int(name)][0] for name in names))


def _run_pipeline(model: Any, targets: list[Any]) -> set[str]:
    """Return the names of the `targets` that pass all of HMMER's filters.

    HMMER omits such a target from its hits if its stochastic domain definition finds no domain, which depends on
    rounding errors. The pipeline's counter reveals that, and bisection then identifies the target.
    """
    if not targets:
        return set()
    pipeline = plan7.Pipeline(model.alphabet, T=-1e9, null2=False, **_P_VALUES)
    hits: Any = pipeline.search_hmm(model, easel.DigitalSequenceBlock(model.alphabet, targets))
    names, passed_count = {hit.name for hit in hits}, hits.__getstate__()["pipeline"]["n_past_fwd"]
    if passed_count == len(names):
        return names
    if passed_count == len(targets):
        return {target.name for target in targets}
    others = [target for target in targets if target.name not in names]
    return names | _run_pipeline(model, others[::2]) | _run_pipeline(model, others[1::2])
