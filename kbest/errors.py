"""The exceptions and warnings that kbest adds to the built-in ones."""

from typing import Self

from kbest._pickling.versioning import export_from


@export_from("kbest")
class InvalidInputError(ValueError):
    """An input sequence is invalid: it has an unknown symbol, a NaN score or the wrong shape, for example.

    Parameters
    ----------
    subject : str
        The part of the message before the position, or the whole message if there is no position.
    position : int, optional
        The 0-based position of the invalid value, in the input as the caller passed it.
    predicate : str, default ""
        The part of the message after the position.
    index : int, optional
        The index of the input in its batch.

    Examples
    --------
    >>> print(kbest.InvalidInputError("the symbol 'Z'", 7, "is not in the alphabet", index=2))
    input 2: the symbol 'Z' at position 7 is not in the alphabet
    """

    def __init__(
        self, subject: str, position: int | None = None, predicate: str = "", index: int | None = None
    ) -> None:
        super().__init__(subject, position, predicate, index)
        self.position = position
        self.index = index

    def __replace__(self, **location: int | None) -> Self:
        subject, _, predicate, _ = self.args
        return type(self)(
            subject, location.get("position", self.position), predicate, location.get("index", self.index)
        )

    def __str__(self) -> str:
        subject, _, predicate, _ = self.args
        location = "" if self.position is None else f"at position {self.position}"
        return _format_index(self.index) + " ".join(filter(None, (subject, location, predicate)))


@export_from("kbest")
class NoPathError(ValueError):
    """Every path through the model has zero probability on this input.

    Parameters
    ----------
    position : int
        The first position that no path reaches, or the last position if no path may end there.
    index : int, optional
        The index of the input in its batch.
    """

    def __init__(self, position: int, index: int | None = None) -> None:
        super().__init__(position, index)
        self.position = position
        self.index = index

    def __replace__(self, **location: int | None) -> Self:
        position = location.get("position")
        error = type(self)(self.position if position is None else position, location.get("index", self.index))
        for note in getattr(self, "__notes__", ()):
            error.add_note(note)
        return error

    def __str__(self) -> str:
        cause = f"all paths have zero probability at position {self.position}"
        return f"{_format_index(self.index)}the model has no path for this input: {cause}"


@export_from("kbest")
class ConvergenceWarning(UserWarning):
    """Training reached the default `max_iterations` before it converged."""

    def __init__(self, message: str) -> None:
        super().__init__(message)


def _format_index(index: int | None) -> str:
    return "" if index is None else f"input {index}: "
