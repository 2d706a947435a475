"""Forced alignment with the interface of torchaudio's."""

import torch
from torch import Tensor

from kbest._support.checks import as_integer
from kbest.ctc import align_batch


def forced_align(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | None = None,
    target_lengths: Tensor | None = None,
    blank: int = 0,
) -> tuple[Tensor, Tensor]:
    """Align each transcript to its CTC output, as `torchaudio.functional.forced_align` does, for any batch size.

    The search runs on the CPU in float64. Among alignments that tie, it may select a different one than torchaudio.

    Parameters
    ----------
    log_probs : Tensor, shape (batch, frames, symbols)
        The log probabilities.
    targets : Tensor of int, shape (batch, length)
        The transcripts, without blanks. The padding after `target_lengths` may have any value.
    input_lengths, target_lengths : Tensor of int, shape (batch,), optional
        The number of frames and of tokens of each input. By default, all of them.
    blank : int, default 0
        The index of the blank.

    Returns
    -------
    symbols : Tensor, shape (batch, frames)
        The symbol of each frame in the best alignment, in the dtype of `targets`. The padding is `blank`.
    scores : Tensor, shape (batch, frames)
        The log probability of that symbol, in the dtype of `log_probs`. The padding is 0.

    Raises
    ------
    ValueError
        If a shape or a length is invalid.
    InvalidInputError, NoPathError
        If an input has an invalid token or score, or too few frames, with its `index`.

    Examples
    --------
    >>> import torch
    >>> from kbest.torch import forced_align
    >>> log_probs = torch.tensor([[[0.8, 0.1, 0.1], [0.1, 0.8, 0.1], [0.5, 0.4, 0.1], [0.1, 0.1, 0.8]]]).log()
    >>> forced_align(log_probs, torch.tensor([[1, 2]]))[0].tolist()
    [[0, 1, 0, 2]]
    """
    if log_probs.ndim != 3 or not log_probs.is_floating_point():
        raise ValueError(
            f"log_probs must be floats of shape (batch, frames, symbols), not {log_probs.dtype} {(*log_probs.shape,)}"
        )
    batch_size, max_frames, symbol_count = log_probs.shape
    if targets.ndim != 2 or len(targets) != batch_size:
        raise ValueError(f"targets must have shape ({batch_size}, length), not {(*targets.shape,)}")
    if not 0 <= as_integer(blank, "blank") < symbol_count:
        raise ValueError(f"blank must be a symbol's index, from 0 to {symbol_count - 1}, not {blank}")
    frame_counts = _as_lengths(input_lengths, "input_lengths", batch_size, max_frames)
    token_counts = _as_lengths(target_lengths, "target_lengths", batch_size, targets.shape[1])
    transcripts = [row[:count] for row, count in zip(targets.cpu().numpy(), token_counts, strict=True)]
    scores = log_probs.detach().to("cpu", torch.promote_types(log_probs.dtype, torch.float32)).numpy()

    symbols = torch.full((batch_size, max_frames), blank, dtype=torch.int64, device="cpu")
    results = align_batch(scores, transcripts, blank=blank, lengths=frame_counts)
    for row, tokens, paths in zip(symbols.numpy(), transcripts, results, strict=True):
        states = paths.states[0]
        token_frames = (states % 2).nonzero()[0]  # state 2i + 1 is token i
        row[token_frames] = tokens[states[token_frames] // 2]
    symbols = symbols.to(log_probs.device)
    is_padding = torch.arange(max_frames, device=symbols.device) >= symbols.new_tensor(frame_counts)[:, None]
    return symbols.to(targets.dtype), log_probs.gather(2, symbols[..., None])[..., 0].masked_fill(is_padding, 0)


def _as_lengths(lengths: Tensor | None, name: str, batch_size: int, max_length: int) -> list[int]:
    if lengths is None:
        return [max_length] * batch_size
    lengths = torch.as_tensor(lengths)
    if lengths.shape != (batch_size,) or lengths.is_floating_point():
        raise ValueError(f"{name} must be integers of shape ({batch_size},), not {lengths.dtype} {(*lengths.shape,)}")
    values = lengths.tolist()
    for index, length in enumerate(values):
        if not 0 <= length <= max_length:
            raise ValueError(f"{name}[{index}] is {length}, but it must be from 0 to {max_length}")
    return values
