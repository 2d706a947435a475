"""List decoding: try the paths of a convolutional code in order until one passes the CRC."""

from binascii import crc_hqx
from itertools import islice

import numpy as np

import kbest

MEMORY = 6
GENERATORS = (0o171, 0o133)
SIGNALS = np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]])  # for each pair of output bits

# A state is the shift register: the newest bit, above the six before it. It reads the score of the pair that it sends.
REGISTERS = np.arange(2 << MEMORY)
INPUT_BITS, PREVIOUS_BITS = np.divmod(REGISTERS, 1 << MEMORY)
OUTPUTS = [2 * ((r & GENERATORS[0]).bit_count() % 2) + (r & GENERATORS[1]).bit_count() % 2 for r in REGISTERS.tolist()]
CODE = kbest.Chain(
    np.where(REGISTERS[:, None] >> 1 == PREVIOUS_BITS, 0, -np.inf),
    start=np.where(PREVIOUS_BITS == 0, 0, -np.inf),
    end=np.where(REGISTERS >> 1 == 0, 0, -np.inf),
    columns=OUTPUTS,
)


def transmit_message(message, noise, rng):
    """Append a CRC, then zeros that flush the register, encode the bits, and add Gaussian noise."""
    frame = message + crc_hqx(message, 0xFFFF).to_bytes(2)
    register, signals = 0, []
    for bit in [*np.unpackbits(np.frombuffer(frame, np.uint8)).tolist(), *[0] * MEMORY]:
        register = bit << MEMORY | register >> 1
        signals.append(SIGNALS[OUTPUTS[register]])
    return rng.normal(signals, noise)


def decode_frame(received, noise, max_candidates=200):
    """Return the most probable message with a valid CRC and its rank, or (None, None). A frame may have any length."""
    scores = received @ SIGNALS.T / noise**2
    # A wrong candidate passes the CRC with probability 1/65,536, so their number is limited.
    for rank, path in enumerate(islice(CODE.iter_paths(scores), max_candidates), 1):
        frame = np.packbits(INPUT_BITS[path.states[:-MEMORY]]).tobytes()
        if crc_hqx(frame, 0xFFFF) == 0:
            return frame[:-2], rank
    return None, None


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    message, noise, frames = b"hello, world", 0.9, 100
    results = [decode_frame(transmit_message(message, noise, rng), noise) for _ in range(frames)]
    ranks = [rank for decoded, rank in results if decoded == message]
    print(f"of {frames} frames, the best path recovers {ranks.count(1)} and the list {len(ranks)}")
