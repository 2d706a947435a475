"""Pickles name only public paths and carry a version, so that private modules can move."""

from collections.abc import Callable
from typing import Any, SupportsIndex

PICKLE_VERSION = 1


def export_from[Class: type](module: str) -> Callable[[Class], Class]:
    """Return a class decorator that makes the public `module` the class's path, and adds a version to its pickles.

    The class's pickled state must consist of built-in types, NumPy arrays and other exported classes.
    """

    def decorate(cls: Class) -> Class:
        cls.__module__ = module
        cls.__reduce_ex__ = _reduce_with_version  # type: ignore[method-assign, assignment]
        return cls

    return decorate


def _reduce_with_version(self: object, protocol: SupportsIndex) -> tuple[Any, ...]:
    factory, arguments, *state = tuple(object.__reduce_ex__(self, max(int(protocol), 2)))
    return restore_object, (PICKLE_VERSION, factory, *arguments), *state


def restore_object(version: int, factory: Callable[..., object], *arguments: object) -> object:
    """Recreate a pickled kbest object. `pickle` calls this; applications do not need to.

    Parameters
    ----------
    version : int
        The pickle format version of the release that wrote the object.
    factory, *arguments
        The callable that creates the object, and its arguments.

    Returns
    -------
    object
        The result of `factory(*arguments)`.

    Raises
    ------
    ValueError
        If a later release with a newer format wrote the pickle.
    """
    if version > PICKLE_VERSION:
        raise ValueError(f"the pickle has format version {version}, above {PICKLE_VERSION}: upgrade kbest")
    return factory(*arguments)


restore_object.__module__ = "kbest"
