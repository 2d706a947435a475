"""`kbest profile`: build a profile HMM, search a database with it, or list the k best alignments."""

import argparse
import importlib.util
import sys
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from operator import itemgetter
lazy import json

from kbest import PROTEIN, profile
from kbest.cli.common import (
    CHUNK_RESIDUE_COUNT,
    RecordLoop,
    UsageError,
    add_output_option,
    add_threads_option,
    parse_finite_number,
    parse_positive_int,
    parse_positive_number,
    print_diagnostic,
    warn_empty_record,
)
from kbest.io.alignment import FORMAT_NAMES, NamedAlignment, read_alignments
from kbest.io.escaping import escape_tsv_field
from kbest.io.fasta import Record, read_fasta
from kbest.io.hmmer import is_hmmer_name, write_hmmer_model
from kbest.io.output import open_output, to_bytes
from kbest.profile.exporting import to_hmmer_model
from kbest.profile.loading import iter_profiles
from kbest.profile.options import ALIGNMENT_FORMATS, COLUMN_RULES, FILTERS, MODES, PRIORS, STRANDS
from kbest.profile.records import find_irregular_rows, parse_query, prefix_error
from kbest.profile.residues import ALIGNMENT_GAP_CHARACTERS, ALPHABETS
from kbest.profile.scoring import Scorer
from kbest.profile.strands import resolve_strands
lazy from kbest.profile.multiple import format_multiple_alignment
lazy from kbest.storage import dumps

HIT_COLUMNS = "id\tbits\tz\tsignificant\tlength\tevalue"
DOMAIN_COLUMNS = "id\tdomain\tbits\tevalue\tstart\tstop\tstrand\tprofile_start\tprofile_stop\tlength\tprofile_length"
CUTOFF_FLAGS = {"gathering": "ga", "trusted": "tc", "noise": "nc"}
JSON_FIELDS = (
    "probability",
    "bits",
    "start",
    "stop",
    "strand",
    "profile_start",
    "profile_stop",
    "profile_row",
    "sequence_row",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")

    build = _add_action(actions, "build", "estimate a profile from a multiple alignment")
    build.add_argument("alignment", metavar="ALIGNMENT", help=FORMAT_NAMES)
    build.add_argument(
        "--format",
        choices=["json", "hmmer"],
        help="default: hmmer for an output named *.hmm or for several alignments, else json",
    )
    build.add_argument("--alphabet", choices=ALPHABETS, help="default: detected from the residues")
    build.add_argument(
        "--match-columns",
        choices=COLUMN_RULES,
        default="half_gaps",
        help="those with at most half gaps (default), or the maximum a posteriori choice",
    )
    build.add_argument("--prior", choices=PRIORS, help="default: blocks9 for protein, background for DNA")
    build.add_argument(
        "--pseudocount",
        type=parse_positive_number,
        metavar="A",
        help="for each letter with --prior constant, in total with --prior background (default: 1)",
    )
    build.add_argument(
        "--weights",
        choices=["position", "none"],
        default="position",
        help="position, the default, downweights similar sequences",
    )
    build.add_argument(
        "--refine",
        metavar="FASTA",
        help="then run Baum-Welch on these unaligned members and the aligned ones",
    )

    search = _add_action(actions, "search", "rank the sequences of a database by log-odds")
    _add_model_arguments(search)
    thresholds = search.add_mutually_exclusive_group()
    thresholds.add_argument(
        "--expected-members",
        type=parse_positive_number,
        metavar="N",
        help="a hit is significant from log2(sequences / N) bits (default: 1, and at most 1 in 1,000)",
    )
    for cutoff, flag in CUTOFF_FLAGS.items():
        summary = f"list only the sequences and domains that reach the model's {cutoff} cutoffs"
        thresholds.add_argument(f"--cut_{flag}", dest="cutoff", action="store_const", const=cutoff, help=summary)
    search.add_argument(
        "-E",
        dest="max_evalue",
        type=parse_positive_number,
        metavar="X",
        help="list only the sequences with an E-value of at most X",
    )
    search.add_argument("--significant", action="store_true", help="list only the significant hits")
    search.add_argument("--domains", action="store_true", help="write a row for each domain, with its coordinates")
    search.add_argument(
        "--filter",
        choices=FILTERS,
        default="none",
        help="hmmer is many times faster: it scores and lists only the sequences that pass HMMER's filters",
    )

    align = _add_action(actions, "align", "list the k best alignments of each domain")
    _add_model_arguments(align)
    align.add_argument("-k", type=parse_positive_int, default=1, help="alignments for each domain (default: 1)")
    align.add_argument(
        "--local", action="store_true", help="only alternatives that differ from the best in one interval"
    )
    align.add_argument(
        "--min-bits", type=parse_finite_number, metavar="B", help="skip records whose log-odds is under B"
    )
    align.add_argument("--format", choices=["text", "jsonl", *ALIGNMENT_FORMATS], default="text", help="default: text")


def run_command(args: argparse.Namespace) -> int:
    _defer_pyhmmer_imports()
    return {"build": _run_build, "search": _run_search, "align": _run_align}[args.action](args)


def _defer_pyhmmer_imports() -> None:
    """Make pyhmmer's import of `pyhmmer.hmmer` lazy. It is unused here, and is half of pyhmmer's import time."""
    if "pyhmmer" not in sys.modules and (spec := importlib.util.find_spec("pyhmmer")) and spec.loader:
        module = sys.modules["pyhmmer"] = importlib.util.module_from_spec(spec)
        vars(module)["__lazy_modules__"] = ["pyhmmer.hmmer"]
        importlib.util.LazyLoader(spec.loader).exec_module(module)


def _add_action(actions: argparse._SubParsersAction, name: str, summary: str) -> argparse.ArgumentParser:
    parser = actions.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
    add_output_option(parser)
    add_threads_option(parser)
    return parser


def _add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="from 'kbest profile build', or a HMMER3 .hmm file")
    parser.add_argument("fasta", metavar="FASTA", help="plain or compressed; - is standard input")
    parser.add_argument("--name", help="which model of a HMMER3 file, by name or accession")
    parser.add_argument(
        "--mode",
        choices=MODES,
        default="local",
        help="local (default) finds domains inside a sequence; global aligns both from end to end",
    )
    parser.add_argument("--strand", choices=STRANDS, default="both", help="of DNA; + is as given (default: both)")


def _peek_has_multiple[Item](items: Iterator[Item]) -> tuple[bool, Iterator[Item]]:
    """Return whether `items` has more than one item, and an iterator over all of them."""
    start = list(islice(items, 2))
    return len(start) > 1, chain(start, items)


def _run_build(args: argparse.Namespace) -> int:
    with open_output(args.output, inputs=filter(None, [args.alignment, args.refine])) as output:
        has_multiple, alignments = _peek_has_multiple(read_alignments(args.alignment))
        has_json_suffix = (args.output or "").lower().endswith(".json")
        prefers_hmmer = is_hmmer_name(args.output or "") or (has_multiple and not has_json_suffix)
        format = args.format or ("hmmer" if prefers_hmmer else "json")
        if has_multiple and (format == "json" or args.refine is not None):
            limit = (
                "a JSON file holds one profile: write a .hmm file"
                if format == "json"
                else "--refine requires exactly one"
            )
            raise ValueError(f"{args.alignment} has several alignments, and {limit}")
        names = set()
        for alignment in alignments:
            if alignment.name in names:
                raise ValueError(f"{args.alignment} has two alignments named {alignment.name!r}: rename one")
            names.add(alignment.name)
            model = _build_profile(alignment, args, f"{alignment.name}: " if has_multiple else "")
            if format == "hmmer":
                write_hmmer_model(to_hmmer_model(Scorer(model)), output)
            else:
                output.write(dumps(model.hmm("global")).encode())
    return 0


def _build_profile(alignment: NamedAlignment, args: argparse.Namespace, prefix: str) -> profile.Profile:
    rows = alignment.rows
    options = {"prior": args.prior, "pseudocount": args.pseudocount, "weights": args.weights}
    try:
        model = profile.build(alignment, alphabet=args.alphabet, match_columns=args.match_columns, **options)
    except ValueError as error:
        raise prefix_error(error, prefix) from None
    molecule = "protein" if model.alphabet == PROTEIN else "DNA"
    print_diagnostic(f"{prefix}{len(model)} match columns from {len(rows)} {molecule} sequences")
    if args.refine is None:
        return model
    members = [Record(row.id, row.sequence.translate(None, ALIGNMENT_GAP_CHARACTERS)) for row in rows]
    members = [member for member in members if member.sequence]
    for record in read_fasta(args.refine):
        if record.sequence:
            members.append(record)
        else:
            warn_empty_record(record.id)
    model, history, converged = profile.refine(model, members, threads=args.threads, **options)
    outcome = "converged" if converged else "stopped"
    print_diagnostic(f"refined on {len(members)} sequences: {outcome} after {len(history)} iterations")
    return model


def _run_search(args: argparse.Namespace) -> int:
    if args.mode == "global" and (args.domains or args.filter != "none" or args.cutoff):
        raise UsageError("--domains, --filter and the --cut options require --mode local")
    has_multiple, models = _peek_has_multiple(iter_profiles(args.model, name=args.name))
    first = next(models)
    options = ("mode", "strand", "domains", "filter", "expected_members", "cutoff", "max_evalue", "threads")

    def validate_records(records: list[Record]) -> list[None]:
        for index in find_irregular_rows(list(map(itemgetter(1), records)), first.alphabet):
            parse_query(records[index].sequence, first.alphabet)
        return [None] * len(records)

    loop = RecordLoop(args.fasta, threads=1)
    with open_output(args.output, inputs=[args.fasta, args.model]) as output:
        records = map(itemgetter(0), loop.map(validate_records))
        database = list(records) if has_multiple else records
        header = (DOMAIN_COLUMNS if args.domains else HIT_COLUMNS) + "\tmodel" * has_multiple + "\n"
        for model in chain([first], models):
            if model.alphabet != first.alphabet:
                raise ValueError(f"{args.model} mixes protein and DNA models ({first.name}, {model.name}): use --name")
            hits = model.search(database, **{name: getattr(args, name) for name in options})
            selected = (hit for hit in hits if hit.significant or not args.significant)
            end = f"\t{escape_tsv_field(model.name)}\n" if has_multiple else "\n"
            output.write(to_bytes(header))
            output.writelines(
                to_bytes(row + end) for hit in selected for row in _format_hit_rows(hit, args.domains, len(model))
            )
            header = ""
    return loop.exit_status


def _format_hit_rows(hit: profile.Hit, by_domain: bool, profile_length: int) -> Iterator[str]:
    name = escape_tsv_field(hit.id)
    if not by_domain:
        significant = "yes" if hit.significant else "no"
        yield f"{name}\t{hit.bits:.2f}\t{hit.z:.2f}\t{significant}\t{hit.length}\t{hit.evalue:.3g}"
    for number, (bits, evalue, *coordinates) in enumerate(hit.domains, 1):
        yield "\t".join(
            [name, str(number), f"{bits:.2f}", f"{evalue:.3g}", *map(str, [*coordinates, hit.length, profile_length])]
        )


def _run_align(args: argparse.Namespace) -> int:
    model = profile.load(args.model, name=args.name)
    resolve_strands(args.strand, model.alphabet)  # Report an invalid --strand once, not per record.
    # A chunk's results are buffered until they are written, so the chunk size decreases with k.
    loop = RecordLoop(args.fasta, threads=args.threads, chunk_residue_count=CHUNK_RESIDUE_COUNT // args.k)
    with open_output(args.output, inputs=[args.fasta, args.model]) as output:
        results = loop.map(lambda records: list(map(partial(_align_record, model, args), records)))
        if args.format in ALIGNMENT_FORMATS:
            rows = ((record.id, alignment) for record, domains in results for domain in domains for alignment in domain)
            output.writelines(format_multiple_alignment(rows, args.format))
        else:
            format_record = _format_text if args.format == "text" else _format_json
            output.writelines(
                to_bytes(format_record(record.id, domains) + "\n") for record, domains in results if domains
            )
    return loop.exit_status


def _align_record(model: profile.Profile, args: argparse.Namespace, record: Record) -> list[profile.Alignments]:
    """Return the alignments of each domain, or those of the full record if it has no domain."""
    sequence, options = record.sequence, {"mode": args.mode, "strand": args.strand}
    if args.min_bits is not None and model.log_odds(sequence, **options) < args.min_bits:
        return []
    domains = (
        model.align_domains(sequence, args.k, strand=args.strand, local=args.local) if args.mode == "local" else []
    )
    domains = domains or [model.align(sequence, args.k, local=args.local, **options)]
    for domain in domains:
        _ = domain.mass  # Compute and cache the forward sum on the worker thread.
    return domains


def _format_text(name: str, domains: list[profile.Alignments]) -> str:
    numbers = range(1, len(domains) + 1) if len(domains) > 1 else [None]
    return "\n".join(domain.format(name, domain=number) for number, domain in zip(numbers, domains, strict=True))


def _format_json(name: str, domains: list[profile.Alignments]) -> str:
    selected = [
        {"domain": number, "rank": alignment.rank + 1, **{field: getattr(alignment, field) for field in JSON_FIELDS}}
        for number, domain in enumerate(domains, 1)
        for alignment in domain
    ]
    return json.dumps({"id": name, "length": len(domains[0].sequence), "alignments": selected})
