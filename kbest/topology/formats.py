"""Formats predictions as text, in kbest's formats and those of Phobius, TMHMM and DeepTMHMM.

Coordinates are 1-based and inclusive, except in `jsonl`, where they are 0-based and half-open.
"""

import json
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kbest.io.escaping import escape_gff3_id
from kbest.io.gaps import remove_gaps
from kbest.topology.labels import LABEL_NAMES, LABEL_SPECS, SIGNAL, LabelSpec, find_segments
from kbest.topology.prediction import Prediction, Topology


def _build_translation(field: str) -> dict[int, str]:
    return {ord(label): getattr(spec, field) for label, spec in LABEL_SPECS.items()}


_THREE_LINE, _AS_PHOBIUS, _AS_TMHMM = map(_build_translation, ("three_line", "without_barrels", "without_signals"))
_THREE_LINE_TYPES = {(False, False): "GLOB", (True, False): "SP", (False, True): "TM", (True, True): "SP+TM"}
_PHOBIUS_FEATURES = {
    "n": ("DOMAIN", "N-REGION."),
    "h": ("DOMAIN", "H-REGION."),
    "c": ("DOMAIN", "C-REGION."),
    "M": ("TRANSMEM", ""),
    "i": ("DOMAIN", "CYTOPLASMIC."),
    "o": ("DOMAIN", "NON CYTOPLASMIC."),
}
_TABLE_ROW = "%-30s %6s %4s %11s %-6s %-10s %7s %-4s %-30s %7s %8s %10s\n"
_TMHMM_WARNING_RESIDUES = 10
_SUMMARY_WIDTH = 120
_N_TERMINUS_NAMES = {"i": "N-in", "o": "N-out", "p": "N-periplasm"}


class Format(NamedTuple):
    """An output format: `header`, then the text of each protein, joined by `separator`.

    Attributes
    ----------
    write : callable
        `write(record_id, sequence, prediction)` returns the text of one protein.
    header, separator : str
        The text before the first protein, and between two proteins.
    shows_alternatives, needs_posteriors : bool
        Whether `write` reads `prediction.alternatives`, and `prediction.posteriors`.
    """

    write: Callable[[str, str, Prediction], str]
    header: str = ""
    shows_alternatives: bool = False
    needs_posteriors: bool = False
    separator: str = ""


def format_topology(topology: Topology) -> str:
    """Return the notation of Phobius and TMHMM, such as `n4-15c20/21o396-419i`. A barrel's sides are `p` and `o`."""
    return _format_signal_peptide(topology) + _format_crossings(topology)


def _format_signal_peptide(topology: Topology) -> str:
    if topology.cleavage is None:
        return ""
    signal = topology.labelling[: topology.cleavage]
    first, last = signal.count("n") + 1, len(signal) - signal.count("c")
    return f"n{first}-{last}c{len(signal)}/{len(signal) + 1}"


def _format_crossings(topology: Topology) -> str:
    notation = side = topology.n_terminus
    for start, stop in topology.helices or topology.strands:
        # In a custom model, a helix may start and end on the same side, or be the last segment.
        side = topology.labelling[stop : stop + 1] or ("i" if side == "o" else "o")
        notation += f"{start + 1}-{stop}{side}"
    return notation


def _translate_labels(topology: Topology, labels: dict[int, str]) -> Topology:
    return Topology.from_labelling(topology.labelling.translate(labels), topology.probability)


def _iter_features(topology: Topology) -> Iterator[tuple[LabelSpec, int, int]]:
    """Iterate over (spec, start, stop) of the segments, with the regions of a signal peptide merged."""
    labelling = topology.labelling[0] * (topology.cleavage or 0) + topology.labelling[topology.cleavage :]
    return ((LABEL_SPECS[label], start, stop) for label, start, stop in find_segments(labelling))


def format_probability(probability: float) -> str:
    """Format with three decimals, or in scientific notation if that would round to zero."""
    return f"{probability:.3f}" if probability > 0.0005 else f"{probability:.0e}"


def _format_table(record_id: str, sequence: str, prediction: Prediction) -> str:
    signal_probability, cleavage_probability = (
        "-" if probability is None else f"{probability:.3f}"
        for probability in (prediction.signal_probability, prediction.cleavage_probability)
    )
    rows = [
        _TABLE_ROW
        % (
            record_id,
            len(sequence),
            rank,
            format_probability(topology.probability),
            "yes" if topology.signal_peptide else "no",
            LABEL_NAMES[topology.n_terminus],
            len(topology.helices),
            "yes" if prediction.dual else "no",
            format_topology(topology),
            len(topology.strands),
            signal_probability,
            cleavage_probability if rank == 1 else "-",
        )
        for rank, topology in enumerate((prediction, *prediction.alternatives), 1)
    ]
    return "".join(rows)


def _format_summary(record_id: str, sequence: str, prediction: Prediction) -> str:
    topologies = prediction, *prediction.alternatives
    descriptions = [_describe_topology(topology) for topology in topologies]
    description_width = max(map(len, descriptions))
    residue_count = len(remove_gaps(sequence.encode()).residues)
    lines = [f"{record_id}: {residue_count} aa" + (", possible dual topology" if prediction.dual else "")]
    for topology, description in zip(topologies, descriptions, strict=True):
        line = f"  {format_probability(topology.probability):>5}  {description:<{description_width}}  "
        indent = " " * len(line)
        for segment in re.findall(r"\D[^iop]*", format_topology(topology)):
            if len(line) + len(segment) > _SUMMARY_WIDTH:
                lines.append(line)
                line = indent
            line += segment
        lines.append(line)
    return "\n".join(lines) + "\n"


def format_crossing_count(topology: Topology) -> str:
    count = topology.key[2]
    return f"{count} {'strands' if topology.strands else 'helix' if count == 1 else 'helices'}"


def _describe_topology(topology: Topology) -> str:
    n_terminus = "signal peptide" if topology.signal_peptide else _N_TERMINUS_NAMES[topology.n_terminus]
    return f"{format_crossing_count(topology)}, {n_terminus}"


def _format_jsonl(record_id: str, sequence: str, prediction: Prediction) -> str:
    return json.dumps({"id": record_id} | prediction.to_dict()) + "\n"


def _format_gff3(record_id: str, sequence: str, prediction: Prediction) -> str:
    seqid = escape_gff3_id(record_id)
    return f"##sequence-region {seqid} 1 {len(sequence)}\n" + "".join(
        f"{seqid}\tkbest\t{spec.ontology}\t{start + 1}\t{stop}\t{prediction.probability:.4g}\t.\t.\t"
        f"Name={'signal peptide' if spec.three_line == SIGNAL else spec.name}\n"
        for spec, start, stop in _iter_features(prediction)
    )


def _format_deeptmhmm(record_id: str, sequence: str, prediction: Prediction) -> str:
    rows = (f"{record_id}\t{spec.deeptmhmm}\t{start + 1}\t{stop}\n" for spec, start, stop in _iter_features(prediction))
    header = f"# {record_id} Length: {len(sequence)}\n# {record_id} Number of predicted TMRs: {prediction.key[2]}\n"
    return header + "".join(rows)


def _format_three_line(record_id: str, sequence: str, prediction: Prediction) -> str:
    protein_type = (
        "BETA" if prediction.strands else _THREE_LINE_TYPES[prediction.signal_peptide, bool(prediction.helices)]
    )
    return f">{record_id} | {protein_type}\n{sequence.upper()}\n{prediction.labelling.translate(_THREE_LINE)}\n"


def _format_phobius_row(record_id: str, helices: object, signal: str, topology: str) -> str:
    return f"{record_id:<30} {helices:>2} {signal:>2} {topology}\n"


def _format_phobius_short(record_id: str, sequence: str, prediction: Prediction) -> str:
    signal = "Y" if prediction.signal_peptide else "0"
    return _format_phobius_row(
        record_id, len(prediction.helices), signal, format_topology(_translate_labels(prediction, _AS_PHOBIUS))
    )


def _format_phobius_long(record_id: str, sequence: str, prediction: Prediction) -> str:
    features = [("SIGNAL", "", 0, prediction.cleavage)] if prediction.cleavage else []
    segments = find_segments(prediction.labelling.translate(_AS_PHOBIUS))
    features += [(*_PHOBIUS_FEATURES[label], start, stop) for label, start, stop in segments]
    rows = (f"FT   {key:<8} {start + 1:6d} {stop:6d}       {note}\n" for key, note, start, stop in features)
    return f"ID   {record_id}\n{''.join(rows)}//\n"


def _get_residue_posteriors(sequence: str, prediction: Prediction) -> dict[str, NDArray[np.float64]]:
    """Return the posteriors without the gap positions."""
    if prediction.posteriors is None:
        raise ValueError("prediction.posteriors is None, but the TMHMM formats need it: predict with posteriors=True")
    positions = remove_gaps(sequence.encode()).positions
    if positions is None:
        return prediction.posteriors
    return {label: values[positions] for label, values in prediction.posteriors.items()}


def _format_tmhmm_short(record_id: str, sequence: str, prediction: Prediction) -> str:
    helix = _get_residue_posteriors(sequence, prediction)["M"]
    return (
        f"{record_id}\tlen={len(sequence)}\tExpAA={helix.sum():.2f}\tFirst60={helix[:60].sum():.2f}"
        f"\tPredHel={len(prediction.helices)}\tTopology={_format_crossings(_translate_labels(prediction, _AS_TMHMM))}\n"
    )


def _format_tmhmm_long(record_id: str, sequence: str, prediction: Prediction) -> str:
    posteriors = _get_residue_posteriors(sequence, prediction)
    first_60_sum = posteriors["M"][:60].sum()
    comments = [
        f"Length: {len(sequence)}",
        f"Number of predicted TMHs:  {len(prediction.helices)}",
        f"Exp number of AAs in TMHs: {posteriors['M'].sum():.5f}",
        f"Exp number, first 60 AAs:  {first_60_sum:.5f}",
        f"Total prob of N-in:        {posteriors['i'][0]:.5f}",
    ]
    # If signal peptides are disabled, as in TMHMM, an N-terminal helix may be a signal peptide.
    may_be_signal = not posteriors["h"].any() and first_60_sum > _TMHMM_WARNING_RESIDUES
    if prediction.signal_peptide or may_be_signal:
        comments.append("POSSIBLE N-term signal sequence")
    return "".join(f"# {record_id} {comment}\n" for comment in comments) + "".join(
        f"{record_id}\tTMHMM2.0\t{LABEL_SPECS[label].deeptmhmm}\t{start + 1:6d}{stop:6d}\n"
        for label, start, stop in find_segments(prediction.labelling.translate(_AS_TMHMM))
    )


_TABLE_COLUMNS = "id length rank probability signal n_terminus helices dual topology strands p_signal p_cleavage"

FORMATS = {
    "table": Format(_format_table, _TABLE_ROW % tuple(_TABLE_COLUMNS.split()), shows_alternatives=True),
    "summary": Format(_format_summary, shows_alternatives=True, separator="\n"),
    "jsonl": Format(_format_jsonl, shows_alternatives=True),
    "gff3": Format(_format_gff3, "##gff-version 3\n"),
    "3line": Format(_format_three_line),
    "deeptmhmm": Format(_format_deeptmhmm, "##gff-version 3\n", separator="//\n"),
    # Parsers match the misspelled header.
    "phobius-short": Format(_format_phobius_short, _format_phobius_row("SEQENCE ID", "TM", "SP", "PREDICTION")),
    "phobius-long": Format(_format_phobius_long),
    "tmhmm-short": Format(_format_tmhmm_short, needs_posteriors=True),
    "tmhmm-long": Format(_format_tmhmm_long, needs_posteriors=True),
}
