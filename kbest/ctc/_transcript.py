"""The items of a transcript besides its tokens."""

from collections.abc import Sequence
from typing import Any, SupportsIndex

lazy from numpy.typing import ArrayLike

from kbest._pickling.versioning import export_from

WILDCARD = sentinel("WILDCARD")
"""An item of a transcript that covers one or more frames of anything."""
WILDCARD.__module__ = "kbest.ctc"  # the path in pickles

type TranscriptItems = Sequence[SupportsIndex | OneOf | Any] | ArrayLike


@export_from("kbest.ctc")
class OneOf:
    """An item of a transcript that matches exactly one of several alternatives.

    Parameters
    ----------
    *alternatives : sequence
        Each is a list of tokens, which may also contain `WILDCARD` and `OneOf`. An empty one makes the item optional.

    Examples
    --------
    >>> log_probs = np.log([[0.1, 0.8, 0.05, 0.05], [0.1, 0.1, 0.1, 0.7]])
    >>> kbest.ctc.chain([1, kbest.ctc.OneOf([2], [3], [])]).decode(log_probs)[0].output
    (0, 2)
    """

    alternatives: tuple[TranscriptItems, ...]

    def __init__(self, *alternatives: TranscriptItems) -> None:
        self.alternatives = alternatives

    def __repr__(self) -> str:
        return f"OneOf({', '.join(map(repr, self.alternatives))})"
