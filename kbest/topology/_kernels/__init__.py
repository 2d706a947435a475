"""The network's forward pass, for the instruction set in use."""

from importlib import import_module
from typing import TYPE_CHECKING

from kbest._engine.support.cpu import ACTIVE

if TYPE_CHECKING:
    from kbest.topology._kernels import baseline as kernels
else:
    kernels = import_module(f"{__name__}.{ACTIVE}")

__all__ = ["kernels"]
