"""Converts between the JSON model format and `ModelRecord`. docs/model-format.md specifies the format."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

import kbest.persistence.fields as fields
from kbest import emissions as families
from kbest._support.arrays import Array
from kbest._support.limits import MAX_COLUMNS, ROW_MAXIMUM
from kbest.definitions.alphabet import Alphabet
from kbest.definitions.durations import Duration
from kbest.definitions.transitions import LAYOUTS, fits_dense_budget
from kbest.definitions.tying import Tying
from kbest.emissions import STORABLE_FAMILIES, Family, Table
from kbest.persistence import durations
from kbest.persistence.fields import Document
lazy from kbest.emissions.markov import Markov, infer_order

FORMAT = "kbest-model"
VERSION = 3

_COMMON_KEYS = ("format", "version", "type", "states", "labels", "silent", "start", "end", "layout")
_SEGMENT_KEYS = ("blank_label", "segment_starts")
# The keys that each format version adds, by model type.
_KEYS_BY_VERSION = {
    1: {
        "hmm": {*_COMMON_KEYS, "transitions", "alphabet", "final", "emissions", "emission_row", "tying"},
        "chain": {*_COMMON_KEYS, "transitions", "steps"},
    },
    2: {"hmm": {"family"}, "chain": {"columns"}},
    3: {
        "hmm": {
            "column_names",
            "emission_columns",
            "transition_covariates",
            "markov_order",
            "durations",
            *_SEGMENT_KEYS,
        },
        "chain": {"row_maximum", "durations", "censored", *_SEGMENT_KEYS},
    },
}
_VERSION_2_FAMILIES = ("bernoulli", "gaussian", "gaussian_mixture", "markov", "poisson")
_TYING_KEYS = ("emissions", "transitions", "frozen_emissions", "frozen_transitions")


@dataclasses.dataclass
class ModelRecord:
    """A model's constructor arguments. `emissions` is None for a Chain."""

    states: list[Any]
    labels: list[Any] | None
    silent: Array
    start: Array | None
    end: Array | None
    layout: str
    sources: Array
    targets: Array
    weights: Array
    """(E,), or (steps, E) for a Chain whose scores vary by step."""
    columns: Array | None = None
    emissions: Array | Family | None = None
    final: Array | None = None
    alphabet: Alphabet | None = None
    tying: Tying | None = None
    column_names: list[str] | None = None
    durations: Array | Sequence[Duration | None] | None = None
    censored: bool = False
    emission_columns: list[int] | None = None
    transition_covariates: list[str | int] | None = None
    transition_coefficients: Array | None = None
    covariate_centers: Array | None = None
    blank_label: str | int | None = None
    segment_starts: Array | None = None


def serialize_record(record: ModelRecord) -> Document:
    """Return JSON-compatible values, whose floats round-trip exactly.

    The version is the lowest that defines all of the keys, so that older releases can read the file if possible.
    """
    document: Document = {
        "format": FORMAT,
        "version": VERSION,
        "type": "chain" if record.emissions is None else "hmm",
        "alphabet": None if record.alphabet is None else _serialize_alphabet(record.alphabet),
        "column_names": record.column_names,
        "emission_columns": record.emission_columns,
        "states": record.states,
        "labels": record.labels,
        "blank_label": record.blank_label,
        "segment_starts": None if record.segment_starts is None else np.flatnonzero(record.segment_starts).tolist(),
        "silent": np.flatnonzero(record.silent).tolist() or None,
        "start": None if record.start is None else fields.serialize_numbers(record.start),
        "end": None if record.end is None else fields.serialize_numbers(record.end),
        "final": None if record.final is None else np.flatnonzero(record.final).tolist(),
        "layout": record.layout,
        "columns": None if record.columns is None else record.columns.clip(min=0).tolist(),
        "row_maximum": None if record.columns is None else np.flatnonzero(record.columns < 0).tolist() or None,
        "steps": len(record.weights) if record.weights.ndim == 2 else None,
    }
    edges = zip(
        record.sources.tolist(), record.targets.tolist(), fields.serialize_numbers(record.weights.T), strict=True
    )
    document["transitions"] = list(map(list, edges))
    if isinstance(record.emissions, Family):
        document["family"] = _serialize_family(record.emissions)
        document["markov_order"] = _get_explicit_order(record.emissions)
    elif record.emissions is not None:
        document["emission_row"], document["emissions"] = _deduplicate_rows(record.emissions)
    if record.transition_coefficients is not None and record.covariate_centers is not None:
        document["transition_covariates"] = {
            "columns": record.transition_covariates,
            "centers": record.covariate_centers.tolist(),
            "coefficients": record.transition_coefficients.tolist(),
        }
    if record.tying is not None:
        record.tying.check_states(len(record.states))
        document["tying"] = json.loads(json.dumps({key: getattr(record.tying, key) for key in _TYING_KEYS}))
        document["durations"] = durations.serialize_hmm_durations(record.tying.durations) or None
    if record.durations is not None:
        document["durations"] = durations.serialize_chain_durations(record.durations)
        document["censored"] = record.censored
    document = {key: value for key, value in document.items() if value is not None}
    document["version"] = max(
        version for version, keys in _KEYS_BY_VERSION.items() if document.keys() & keys[document["type"]]
    )
    if "family" in document and document["family"]["name"] not in _VERSION_2_FAMILIES:
        document["version"] = 3
    return document


def dumps(document: Document) -> str:
    """Format JSON with one line per key, transition and emission row."""
    encode = json.JSONEncoder(allow_nan=False).encode

    def format_value(value: Any, indent: str) -> str:
        inner_indent = indent + "  "
        if isinstance(value, dict) and value and len(indent) < 4:
            brackets = "{}"
            items = [f"{encode(key)}: {format_value(item, inner_indent)}" for key, item in value.items()]
        elif isinstance(value, list) and value and isinstance(value[0], list):
            brackets, items = "[]", [encode(item) for item in value]
        else:
            return encode(value)
        return f"{brackets[0]}\n{inner_indent}" + f",\n{inner_indent}".join(items) + f"\n{indent}{brackets[1]}"

    return format_value(document, "") + "\n"


def loads(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_create_object)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply to be a model") from None
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        raise ValueError(f"line {error.lineno}, column {error.colno}: invalid JSON: {cause}") from None


def parse_record(document: Any) -> ModelRecord:
    """Validate types and shapes, and reject array sizes that are disproportionate to the document's."""
    model_type = _check_header(document)
    states = _parse_names(fields.get_field(document, "states", list), "states")
    m = len(states)
    layout = fields.get_field(document, "layout", str, "dense")
    if layout not in LAYOUTS:
        raise ValueError(f'"layout" must be one of {", ".join(LAYOUTS)}, not {layout!r:.40}')
    record = ModelRecord(
        states,
        _parse_names(document["labels"], "labels") if "labels" in document else None,
        fields.parse_mask(document.get("silent", []), "silent", m),
        fields.parse_numbers(document["start"], "start", m) if "start" in document else None,
        fields.parse_numbers(document["end"], "end", m) if "end" in document else None,
        layout,
        *_parse_transitions(document, m),
    )
    if "blank_label" in document:
        [record.blank_label] = fields.check_list([document["blank_label"]], {str, int, bool}, "blank_label", "a label")
    if "segment_starts" in document:
        record.segment_starts = fields.parse_mask(document["segment_starts"], "segment_starts", m)
    if model_type == "hmm":
        record.emissions = _parse_family(document) if "family" in document else _parse_emissions(document, m)
        if "markov_order" in document and not isinstance(record.emissions, Markov):
            raise ValueError('"markov_order" requires the family "markov"')
        if len(record.emissions) != m:
            raise ValueError(f"the emissions are for {len(record.emissions)} states, but there are {m}")
        record.final = fields.parse_mask(document["final"], "final", m) if "final" in document else None
        record.alphabet = (
            _parse_alphabet(fields.get_field(document, "alphabet", dict), m) if "alphabet" in document else None
        )
        record.tying = _parse_tying(fields.get_field(document, "tying", dict), m) if "tying" in document else None
        if "durations" in document:
            items = durations.parse_hmm_durations(fields.get_field(document, "durations", list))
            record.tying = (record.tying or Tying()).with_durations(items)
            record.tying.check_states(m)
        if "column_names" in document:
            record.column_names = fields.check_list(document["column_names"], {str}, "column_names", "strings")
        if "emission_columns" in document:
            indices = fields.parse_indices(document["emission_columns"], "emission_columns", MAX_COLUMNS)
            record.emission_columns = indices.tolist()
        if "transition_covariates" in document:
            _parse_transition_covariates(fields.get_field(document, "transition_covariates", dict), record)
        return record
    if document.keys() & {"columns", "row_maximum"}:
        record.columns = fields.parse_indices(document.get("columns"), "columns", MAX_COLUMNS, m)
        record.columns[fields.parse_indices(document.get("row_maximum", []), "row_maximum", m)] = ROW_MAXIMUM
    if "durations" in document:
        record.durations = durations.parse_chain_durations(fields.get_field(document, "durations", list))
    record.censored = fields.get_field(document, "censored", bool, False)
    return record


def _deduplicate_rows(emissions: Array) -> tuple[list[int] | None, list[Any]]:
    index_by_row: dict[bytes, int] = {}
    row_indices = [index_by_row.setdefault(row.tobytes(), len(index_by_row)) for row in emissions]
    if len(index_by_row) == len(emissions) or not fits_dense_budget(
        emissions.size, len(index_by_row) * emissions.shape[1]
    ):
        return None, emissions.tolist()
    return row_indices, [np.frombuffer(row).tolist() for row in index_by_row]


def _serialize_alphabet(alphabet: Alphabet) -> Document:
    ambiguity = {
        code: members if isinstance(members, str) else list(members) for code, members in alphabet.ambiguity.items()
    }
    return {"symbols": list(alphabet.symbols), "ambiguity": ambiguity, "ignore_case": bool(alphabet.ignore_case)}


def _serialize_family(family: Family) -> Document:
    name = next(
        (name for name, class_name in STORABLE_FAMILIES.items() if getattr(families, class_name) is type(family)), None
    )
    if name is None:
        raise ValueError(
            f"a model file cannot store the family {type(family).__name__}, since loading never runs code: "
            "pickle this model instead"
        )
    if isinstance(family, families.Independent):
        return {"name": name, "columns": [_serialize_column(*item) for item in family.families.items()]}
    arrays = {key: getattr(family, key) for key in _list_array_fields(type(family))}
    return {"name": name} | {key: array.tolist() for key, array in arrays.items() if array is not None}


def _serialize_column(key: str | int, family: Family) -> Document:
    if type(family) is not Table:
        return {"column": key} | _serialize_family(family)
    alphabet = {"alphabet": _serialize_alphabet(family.alphabet)} if family.alphabet else {}
    return {"column": key, "name": "table", "probabilities": family.probabilities.tolist()} | alphabet


def _get_explicit_order(family: Family) -> int | None:
    """Return a Markov family's order if its shape does not determine it, which happens only with one symbol."""
    if isinstance(family, Markov) and family.order != infer_order(family.probabilities.shape, family.n_symbols):
        return family.order
    return None


def _list_array_fields(family_class: type[Family]) -> list[str]:
    """Return the stored fields. A Markov family's order is inferred from its shape, and its alphabet is the model's."""
    return [field.name for field in dataclasses.fields(family_class) if field.name not in ("order", "alphabet")]


def _create_object(pairs: list[tuple[str, Any]]) -> Document:
    document: Document = {}
    for key, value in pairs:
        if key in document:
            raise ValueError(f"the key {key!r} appears twice")
        document[key] = value
    return document


def _check_header(document: Any) -> str:
    if isinstance(document, dict) and isinstance(other := document.get("format"), str) and other != FORMAT:
        raise ValueError(f'not a kbest model: its "format" is {other[:40]!r}, not "{FORMAT}"')
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'not a kbest model: it does not contain "format": "{FORMAT}"')
    version = fields.get_field(document, "version", int)
    if version > VERSION:
        raise ValueError(f"its format version is {version}, and this kbest reads up to {VERSION}: upgrade kbest")
    if version < 1:
        raise ValueError(f"the format version must be at least 1, not {version}")
    model_type = fields.get_field(document, "type", str)
    if model_type not in _KEYS_BY_VERSION[1]:
        raise ValueError(f'"type" must be "hmm" or "chain", not {model_type!r}')
    fields.check_keys(document, (key for since in range(1, version + 1) for key in _KEYS_BY_VERSION[since][model_type]))
    return model_type


def _parse_names(values: Any, key: str) -> list[Any]:
    return fields.check_list(values, {str, int, bool, type(None)}, key, "names")


def _parse_transitions(document: Document, m: int) -> tuple[Array, Array, Array]:
    edges = fields.check_rows(fields.get_field(document, "transitions", list), "transitions", 3)
    sources, targets = (fields.parse_indices([edge[end] for edge in edges], "transitions", m) for end in (0, 1))
    keys = np.sort(sources.astype(np.int64) * m + targets)
    duplicates = keys[1:][keys[1:] == keys[:-1]]
    if len(duplicates):
        raise ValueError(f'"transitions": {duplicates[0] // m} -> {duplicates[0] % m} appears twice')
    weights = [edge[2] for edge in edges]
    if "steps" not in document:
        return sources, targets, fields.parse_numbers(weights, "transitions")
    steps = fields.get_field(document, "steps", int)
    if steps < 0 or not (edges or fits_dense_budget(steps, 0)):
        raise ValueError(f'"steps" is {steps}, which is negative or too large for a model without transitions')
    return sources, targets, fields.parse_matrix(weights, "transitions", steps).T


def _parse_transition_covariates(logit: Document, record: ModelRecord) -> None:
    fields.check_keys(logit, ("columns", "centers", "coefficients"))
    columns = fields.get_field(logit, "columns", list)
    record.transition_covariates = fields.check_list(columns, {str, int}, "columns", "names or indices")
    record.covariate_centers = fields.parse_numbers(fields.get_field(logit, "centers", list), "centers", len(columns))
    record.transition_coefficients = fields.parse_array(fields.get_field(logit, "coefficients", list), "coefficients")


def _parse_emissions(document: Document, m: int) -> Array:
    rows = fields.check_list(fields.get_field(document, "emissions", list), {list}, "emissions", "lists")
    table = fields.parse_matrix(rows, "emissions", len(rows[0]) if rows else 0)
    if "emission_row" not in document:
        return table
    if not fits_dense_budget(m * table.shape[1], table.size):
        raise ValueError(
            f'"emission_row" would expand {table.size:,} numbers to {m * table.shape[1]:,}: store every row'
        )
    return table[fields.parse_indices(document["emission_row"], "emission_row", len(table), m)]


def _parse_family(document: Document) -> Family:
    if "emissions" in document or "emission_row" in document:
        raise ValueError('a model file must have "family" or "emissions", not both')
    family = fields.get_field(document, "family", dict)
    if family.get("name") == "independent":
        fields.check_keys(family, ["name", "columns"])
        columns = fields.check_list(fields.get_field(family, "columns", list), {dict}, "columns", "objects")
        keys = fields.check_list([column.get("column") for column in columns], {str, int}, "column", "names or indices")
        if not keys or len(set(keys)) < len(keys):
            raise ValueError(f'"columns" must list one or more distinct columns, not {keys!r:.80}')
        return families.Independent(dict(zip(keys, map(_parse_column, columns), strict=True)))
    has_order = family.get("name") == "markov" and "markov_order" in document
    arguments = {"order": fields.get_field(document, "markov_order", int)} if has_order else {}
    return _parse_array_family(family, arguments)


def _parse_column(column: Document) -> Family:
    family = {key: value for key, value in column.items() if key != "column"}
    if family.get("name") == "independent":
        raise ValueError('"columns": a column cannot have the family "independent"')
    if family.get("name") != "table":
        return _parse_array_family(family, {})
    fields.check_keys(family, ["name", "probabilities", "alphabet"])
    probabilities = fields.parse_array(fields.get_field(family, "probabilities", list), "probabilities")
    if "alphabet" not in family:
        return Table(probabilities)
    alphabet = _parse_alphabet(fields.get_field(family, "alphabet", dict), len(probabilities))
    return Table(probabilities, alphabet=alphabet)


def _parse_array_family(family: Document, arguments: Document) -> Family:
    if (name := fields.get_field(family, "name", str)) not in STORABLE_FAMILIES:
        raise ValueError(f'"family": the name must be one of {", ".join(STORABLE_FAMILIES)}, not {name!r:.40}')
    family_class = getattr(families, STORABLE_FAMILIES[name])
    keys = _list_array_fields(family_class)
    fields.check_keys(family, ["name", *keys])
    optional_keys = {field.name for field in dataclasses.fields(family_class) if field.default is None}
    keys = [key for key in keys if key in family or key not in optional_keys]
    arrays = {key: fields.parse_array(fields.get_field(family, key, list), key) for key in keys}
    return family_class(**arrays, **arguments)


def _parse_alphabet(alphabet: Document, m: int) -> Alphabet:
    fields.check_keys(alphabet, ("symbols", "ambiguity", "ignore_case"))
    ambiguity = fields.get_field(alphabet, "ambiguity", dict, {})
    for members in ambiguity.values():
        fields.check_list(members if type(members) is list else [members], {str}, "ambiguity", "strings")
    symbols = fields.check_list(fields.get_field(alphabet, "symbols", list), {str}, "symbols", "strings")
    if not fits_dense_budget(len(ambiguity) * (len(symbols) + m), len(symbols) + m):
        raise ValueError(f'"ambiguity": {len(ambiguity):,} codes are too many for a model of this size')
    return Alphabet(symbols, ambiguity, ignore_case=fields.get_field(alphabet, "ignore_case", bool, False))


def _parse_tying(tying: Document, m: int) -> Tying:
    fields.check_keys(tying, _TYING_KEYS)

    def parse_states(values: Any) -> list[int]:
        return fields.check_list(values, {int}, "tying", "integers")

    def parse_transitions(pairs: Any) -> list[list[int]]:
        return [parse_states(pair) for pair in fields.check_rows(pairs, "tying", 2)]

    result = Tying(
        map(parse_states, fields.get_field(tying, "emissions", list, [])),
        map(parse_transitions, fields.get_field(tying, "transitions", list, [])),
        parse_states(tying.get("frozen_emissions", [])),
        parse_transitions(tying.get("frozen_transitions", [])),
    )
    result.check_states(m)
    return result
