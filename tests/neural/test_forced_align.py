"""`kbest.torch.forced_align`, against torchaudio's."""

import numpy as np
import pytest
from speech import synthesize_frames

import kbest

torch = pytest.importorskip("torch")
forced_align = pytest.importorskip("kbest.torch").forced_align


@pytest.mark.parametrize("blank", [0, 5])
@pytest.mark.parametrize("dtype, target_dtype", [(torch.float32, torch.int32), (torch.float64, torch.int64)])
def test_batch_matches_torchaudio_on_each_input(blank, dtype, target_dtype):
    torchaudio = pytest.importorskip("torchaudio")
    rng = np.random.default_rng(blank)
    tokens = [rng.integers(1, 6, length) for length in [1, 2, 40, 300, 7]]
    inputs = [torch.tensor(np.roll(synthesize_frames(rng, row, 6, 2), blank, axis=1), dtype=dtype) for row in tokens]
    targets = [torch.tensor((row + blank) % 6, dtype=target_dtype) for row in tokens]
    symbols, scores = forced_align(
        torch.nn.utils.rnn.pad_sequence(inputs, True, np.nan),
        torch.nn.utils.rnn.pad_sequence(targets, True, -100),
        torch.tensor(list(map(len, inputs))),
        torch.tensor(list(map(len, targets))),
        blank,
    )
    for index, (x, target) in enumerate(zip(inputs, targets, strict=True)):
        expected = torchaudio.functional.forced_align(x[None], target[None], blank=blank)
        torch.testing.assert_close(forced_align(x[None], target[None], blank=blank), expected, rtol=0, atol=0)
        torch.testing.assert_close((symbols[index, None, : len(x)], scores[index, None, : len(x)]), expected)
        assert (symbols[index, len(x) :] == blank).all() and not scores[index, len(x) :].any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_and_empty_transcript(dtype):
    log_probs = torch.tensor([[[-3.0, -1.0], [-1.0, -2.0]]] * 2, dtype=dtype, requires_grad=True)
    symbols, scores = forced_align(log_probs, torch.tensor([[1], [1]]), target_lengths=torch.tensor([1, 0]))
    assert symbols.tolist() == [[1, 0], [0, 0]] and scores.tolist() == [[-1, -1], [-3, -1]] and scores.dtype == dtype


@pytest.mark.parametrize(
    "targets, options, message",
    [
        ([[0]], {}, "which is the blank"),
        ([[3]], {}, "column 3"),
        ([[1.0]], {}, "float32"),
        ([[1], [1]], {}, "targets must have shape"),
        ([[1]], {"blank": 3}, "blank must be"),
        ([[1]], {"input_lengths": torch.tensor([3])}, r"input_lengths\[0\] is 3"),
        ([[1]], {"target_lengths": torch.tensor([1, 1])}, "target_lengths must be"),
    ],
)
def test_invalid_arguments_raise(targets, options, message):
    with pytest.raises(ValueError, match=message):
        forced_align(torch.zeros(1, 2, 3), torch.tensor(targets), **options)


def test_too_few_frames_raise():
    with pytest.raises(kbest.NoPathError):
        forced_align(torch.zeros(1, 2, 3), torch.tensor([[1, 1]]))
