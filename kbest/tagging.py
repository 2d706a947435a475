"""Chains for named-entity and chunk taggers, whose tags are in the BIO, BIOES or BILOU scheme."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from kbest._support.arrays import Array, as_floats, as_list, check_scores
from kbest.models.chain import Chain

__all__ = ["build_chain"]

type TagNames = Sequence[str] | Mapping[int, str] | Mapping[str, str]

OUTSIDE_LABEL = "O"
_UNTYPED_LABEL = "entity"
_TAG_PATTERN = re.compile(r"O|([BIESLU])(?:[-_](.+))?")
_BIOES_PREFIXES = {"L": "E", "U": "S"}


class TagScheme(NamedTuple):
    """Each tag's name and entity type, and boolean masks of the legal tag sequences."""

    names: tuple[str, ...]
    labels: tuple[str, ...]
    begins_entity: Array
    allowed_first: Array
    allowed: Array
    allowed_last: Array

    def create_chain(self, start: Array | float, transitions: Array | float, end: Array | float) -> Chain:
        """Return the chain with these log scores where the scheme allows them, and -inf elsewhere."""
        return Chain(
            np.where(self.allowed, transitions, -np.inf),
            np.where(self.allowed_first, start, -np.inf),
            end=np.where(self.allowed_last, end, -np.inf),
            states=self.names,
            labels=self.labels,
            blank_label=OUTSIDE_LABEL if OUTSIDE_LABEL in self.labels else None,
            segment_starts=self.begins_entity,
        )


def build_chain(tag_names: TagNames, transitions: ArrayLike | None = None) -> Chain:
    """Build the `Chain` whose paths are the legal tag sequences, and whose segments are the entities.

    Parameters
    ----------
    tag_names : sequence of str, or mapping from index to str
        The tag of each column of the tagger's scores, such as a model's `id2label`. A tag is "O", or one of the
        prefixes B, I, E, S, L and U, then "-" and the entity type. A tag without a type has the label "entity".
    transitions : array_like of shape (tags, tags), optional
        `transitions[i, j]` is the log score of tag j after tag i, where that is legal. The default is 0.

    Returns
    -------
    Chain
        Its input is an (n, tags) array of log scores, such as logits. A segment's label is the entity type, or "O".
        Adjacent entities are separate segments, and a path's `output` lists the types of its entities.

    Raises
    ------
    ValueError
        If a name is not such a tag, or no legal sequence contains it, or `transitions` has the wrong shape.

    Examples
    --------
    >>> chain = kbest.tagging.build_chain(["O", "B-PER", "I-PER"])
    >>> chain.decode([[0, 4, 0], [0, 4, 0], [0, 0, 4], [4, 0, 0]])[0].segments
    [('PER', 0, 1), ('PER', 1, 3), ('O', 3, 4)]
    """
    scheme = parse_tag_names(tag_names)
    if transitions is None:
        return scheme.create_chain(0.0, 0.0, 0.0)
    scores = check_scores(as_floats(transitions, "transitions", scheme.allowed.shape), "transitions")
    return scheme.create_chain(0.0, scores, 0.0)


def parse_tag_names(tag_names: TagNames) -> TagScheme:
    names = _list_tag_names(tag_names)
    prefixes, labels = map(np.array, zip(*map(_parse_tag, names, range(len(names)), strict=True), strict=True))
    continues_entity, can_continue = np.isin(prefixes, ["I", "E"]), np.isin(prefixes, ["B", "I"])
    # Where the scheme has end tags, only they close an entity.
    can_close = ~can_continue if "E" in prefixes else np.ones(len(names), bool)
    is_same_entity = can_continue[:, None] & (labels[:, None] == labels)

    for index, (prefix, label) in enumerate(zip(prefixes.tolist(), labels.tolist(), strict=True)):
        required = {"B"} if continues_entity[index] else set()
        required |= set() if can_close[index] else {"E"}
        if missing := required - set(prefixes[labels == label]) - {prefix}:
            role = "begins" if "B" in missing else "ends"
            raise ValueError(
                f"tag_names[{index}] is {names[index]!r}, but no tag {role} an entity of that type, "
                "so no legal sequence contains it"
            )
    return TagScheme(
        names,
        tuple(labels.tolist()),
        begins_entity=np.isin(prefixes, ["B", "S"]),
        allowed_first=~continues_entity,
        allowed=np.where(continues_entity, is_same_entity, can_close[:, None]),
        allowed_last=can_close,
    )


def _list_tag_names(tag_names: TagNames) -> tuple[str, ...]:
    if isinstance(tag_names, Mapping):
        by_index = {str(index): name for index, name in tag_names.items()}  # JSON stores the indices as strings.
        if missing := [index for index in range(len(tag_names)) if str(index) not in by_index]:
            raise ValueError(f"tag_names must map each index to its tag, as id2label does, but has no key {missing[0]}")
        tag_names = [by_index[str(index)] for index in range(len(by_index))]
    if not (names := tuple(as_list(tag_names, "tag_names"))):
        raise ValueError("tag_names is empty: give the tag of each column of the scores")
    return names


def _parse_tag(name: str, index: int) -> tuple[str, str]:
    """Return the prefix in the BIOES scheme, and the label."""
    match = _TAG_PATTERN.fullmatch(name) if isinstance(name, str) else None
    if match is None or match[2] == OUTSIDE_LABEL:
        raise ValueError(
            f"tag_names[{index}] is {name!r}, but a tag must be 'O', or B, I, E, S, L or U followed by '-' and an "
            "entity type other than 'O', such as 'B-PER'"
        )
    if match[1] is None:
        return "O", OUTSIDE_LABEL
    return _BIOES_PREFIXES.get(match[1], match[1]), match[2] or _UNTYPED_LABEL
