"""The boolean buffers that say which tags and transitions a CRF allows."""

from collections.abc import Callable
from typing import Any, SupportsIndex

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from kbest._support.arrays import Array, as_array, check_shape, raise_on_invalid


class ConstraintTensor(Tensor):
    """A tensor whose values survive `empty_like`.

    `Module.to_empty` and transformers' `from_pretrained` replace every buffer that the checkpoint lacks by `empty_like`
    and call no hook. A plain buffer would then hold uninitialized memory. One on the meta device stays there.
    """

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is torch.empty_like and args:
            source, options = args[0], kwargs or {}
            device = source.device if source.is_meta else options.get("device") or source.device
            return source.to(device, options.get("dtype") or source.dtype, copy=True)
        result = super().__torch_function__(function, types, args, kwargs)
        is_derived = isinstance(result, cls) and function not in (Tensor.to, Tensor.cpu, Tensor.cuda)
        return result.as_subclass(Tensor) if is_derived else result

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)


def create_constraint(value: ArrayLike | Tensor | None, name: str, shape: tuple[int, ...]) -> Tensor | None:
    """Return a validated copy of `value` on the default device, or on the CPU if that is the meta device."""
    if value is None:
        return None
    if isinstance(value, Tensor) and value.is_meta:  # Its values can only come from a checkpoint.
        return torch.empty(shape, dtype=torch.bool, device="meta").as_subclass(ConstraintTensor)
    device = "cpu" if torch.get_default_device().type == "meta" else None
    return torch.tensor(as_boolean_mask(value, name, shape), device=device).as_subclass(ConstraintTensor)


def apply_constraint(scores: Tensor, allowed: Tensor | None, name: str) -> Array:
    """Return `scores` as a float64 array, with -inf where `allowed` is False."""
    array = as_array(scores, "a parameter").astype(float)
    if allowed is None:
        return array
    if allowed.is_meta:
        raise ValueError(
            f"{name} has no values: it was created on the meta device, and no checkpoint has set it. "
            "Pass it to CRF as a list, a NumPy array or a tensor with device='cpu'"
        )
    return np.where(as_array(allowed.as_subclass(Tensor), name), array, -np.inf)


def as_boolean_mask(value: ArrayLike | Tensor, name: str, shape: tuple[int, ...]) -> Array:
    array = as_array(value, name)
    check_shape(array, name, shape)
    if array.dtype != bool:
        raise_on_invalid(array, (array != 0) & (array != 1), name, "but it must be True, False, 1 or 0")
    return array.astype(bool)
