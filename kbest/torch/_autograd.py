"""Connects `LogLikelihood` to autograd and `torch.func`.

Under `torch.func`, a tensor's data can be read only inside a Function's `forward`, so the gradient is a Function too.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from kbest._support.arrays import Array, as_array
from kbest.torch._likelihood import LogLikelihood

FORWARD_MODE_MESSAGE = "kbest.torch.CRF does not support forward-mode differentiation: use backward or torch.func.grad"
_SECOND_DERIVATIVE_MESSAGE = "kbest.torch.CRF has no second derivative: its gradient cannot be differentiated"


def to_result_tensor(values: Array, emissions: Tensor, transitions: Tensor) -> Tensor:
    """Return `values` on the device of `emissions`, with the promoted dtype of `emissions` and `transitions`."""
    return torch.from_numpy(values).to(emissions.device, torch.promote_types(emissions.dtype, transitions.dtype))


class LogLikelihoodFunction(torch.autograd.Function):
    """Returns the log-likelihood, and the `LogLikelihood` that `evaluate` creates from the other arguments."""

    @staticmethod
    def forward(
        evaluate: Callable[..., LogLikelihood],
        tags: Tensor,
        mask: Tensor | None,
        emissions: Tensor,
        start: Tensor,
        transitions: Tensor,
        end: Tensor,
    ) -> tuple[Tensor, LogLikelihood]:
        likelihood = evaluate(tags, mask, emissions, start, transitions, end)
        return to_result_tensor(likelihood.compute_value(), emissions, transitions), likelihood

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, LogLikelihood]) -> None:
        ctx.likelihood = output[1]
        ctx.save_for_backward(*inputs[3:])

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *_GradientFunction.apply(ctx.likelihood, output_gradients[0], *ctx.saved_tensors)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> NoReturn:
        raise NotImplementedError(FORWARD_MODE_MESSAGE)


class _GradientFunction(torch.autograd.Function):
    @staticmethod
    def forward(likelihood: LogLikelihood, output_gradient: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        with np.errstate(invalid="ignore", over="ignore"):  # A loss scaler checks for the inf or NaN that it causes.
            emissions, *parameters = likelihood.compute_gradients(as_array(output_gradient, "the gradient"))
        gradients = likelihood.batch.unpack(emissions, 0), *parameters
        return tuple(torch.from_numpy(gradient).to(tensor) for gradient, tensor in zip(gradients, inputs, strict=True))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        """`torch.func` requires this method, but there is nothing to save."""

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> NoReturn:
        raise NotImplementedError(_SECOND_DERIVATIVE_MESSAGE)

    @staticmethod
    def vmap(
        info: Any, in_dims: tuple[Any, ...], likelihood: LogLikelihood, output_gradients: Tensor, *inputs: Tensor
    ) -> tuple[tuple[Tensor, ...], int]:
        """For `torch.func.jacrev`, which maps over the output gradient."""
        rows = [_GradientFunction.apply(likelihood, row, *inputs) for row in output_gradients.unbind(in_dims[1])]
        return tuple(map(torch.stack, zip(*rows, strict=True))), 0
