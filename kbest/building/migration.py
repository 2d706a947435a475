"""Converts the durations in pickles of 0.3, whose states counted down to the end of a segment."""

from typing import Any

from kbest.definitions.durations import Duration


class CountdownStep:
    """Unpickles as a plain (source, target, probability) tuple."""

    def __new__(cls, *fields: float) -> Any:
        return fields


class CountdownDuration:
    """Unpickles as the `Duration` with the same length distribution."""

    def __new__(cls, size: int, steps: tuple[tuple[int, int, float], ...], leave: float, silent_entry: bool) -> Any:
        loops = [probability for source, target, probability in steps if source == target]
        if len(loops) == size:  # `Duration.chain`, whose states are unchanged
            return Duration(size, steps, leave)
        max_length = size - silent_entry
        # With several lengths, the entry state chose one by its jump into the countdown.
        lengths = {
            max_length + 1 - target: probability for source, target, probability in steps if source == 0 < target
        }
        return Duration.explicit(lengths if len(lengths) > 1 else {max_length: 1.0}, tail=sum(loops))
