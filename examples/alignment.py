"""Word times with confidences, from a CTC network's output and an imperfect transcript.

Usage: alignment.py [OUTPUT.vtt | OUTPUT.TextGrid]
"""

import html
import itertools
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

import kbest
from kbest.ctc import WILDCARD, OneOf

SECONDS_PER_FRAME = 0.02
SEPARATOR = "|"


class Word(NamedTuple):
    text: str
    start: float  # in seconds
    stop: float
    probability: float  # that the word overlaps this interval, given the transcript
    fit: float  # 1 if greedy decoding gives its characters, and near 0 if the network predicts others

    @property
    def confidence(self):
        return self.probability * self.fit


def parse_transcript(transcript, symbols):
    """Return the items for `kbest.ctc.chain`, each token's word index, and the words.

    A/B is one of two words, A/ is an optional word, and * is speech that was not transcribed.
    """
    items, word_indices, words = [], [], []
    for choices in transcript.split():
        alternatives = []
        for word in choices.split("/"):
            tokens = [WILDCARD] if word == "*" else [symbols.index(character) for character in word]
            alternatives.append([*tokens, symbols.index(SEPARATOR)] if word else [])
            if word:
                word_indices += [len(words)] * len(tokens) + [-1]
                words.append(word)
        items.append(OneOf(*alternatives))
    return items, word_indices, words


def align_words(log_probs, transcript, symbols):
    """Return a `Word` for each word that the best alignment takes. The audio may begin before it, and end after it."""
    items, word_indices, words = parse_transcript(transcript, symbols)
    chain = kbest.ctc.chain(items, words=word_indices, free_ends=True)
    path = chain.decode(log_probs)[0]
    columns = chain.columns[path.states]
    columns = np.where(columns == chain.ROW_MAXIMUM, log_probs.argmax(axis=1), columns)
    log_ratios = log_probs[np.arange(len(log_probs)), columns] - log_probs.max(axis=1)
    summary = path.summarize_segments()
    rows = zip(*(summary[key] for key in ("label", "start", "stop", "overlap_probability")), strict=True)
    return [
        Word(
            words[label],
            start * SECONDS_PER_FRAME,
            stop * SECONDS_PER_FRAME,
            probability,
            np.exp(log_ratios[start:stop].sum()),
        )
        for label, start, stop, probability in rows
        if label != kbest.ctc.BLANK_LABEL
    ]


def format_timestamp(seconds):
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"


def format_webvtt(words):
    """Return subtitles with a cue for each word, whose identifier has the confidence."""
    return "WEBVTT\n" + "".join(
        f"\n{index} confidence={word.confidence:.2f}\n"
        f"{format_timestamp(word.start)} --> {format_timestamp(word.stop)}\n{html.escape(word.text, quote=False)}\n"
        for index, word in enumerate(words, 1)
    )


def format_textgrid(words, duration):
    """Return a Praat TextGrid in the short text format, with a tier of words and a tier of confidences."""
    times = sorted({0, duration, *(word.start for word in words), *(word.stop for word in words)})
    lines = ['File type = "ooTextFile"', 'Object class = "TextGrid"', "", 0, f"{duration:.3f}", "<exists>", 2]
    tiers = {
        "words": {word.start: word.text.replace('"', '""') for word in words},
        "confidence": {word.start: f"{word.confidence:.2f}" for word in words},
    }
    for name, texts in tiers.items():
        lines += ['"IntervalTier"', f'"{name}"', 0, f"{duration:.3f}", len(times) - 1]
        for start, stop in itertools.pairwise(times):
            lines += [f"{start:.3f}", f"{stop:.3f}", f'"{texts.get(start, "")}"']
    return "".join(f"{line}\n" for line in lines)


def main(output_path=None):
    if output_path and not output_path.lower().endswith((".vtt", ".textgrid")):
        sys.exit(f"the output's name must end with .vtt or .TextGrid, not {output_path}")
    with np.load(Path(__file__).with_name("speech.npz")) as speech:
        first, stop = speech["frame_offsets"][[25, 28]]  # three sentences
        log_probs, symbols = speech["log_probs"][first:stop].astype(np.float32), speech["symbols"].tolist()
    # The second sentence is THEY MAY COME BEFORE THE FIRST SYMBOL AND AFTER THE LAST.
    words = align_words(log_probs, "THEY MIGHT/MAY ALSO/ COME BEFORE THE THIRD SYMBOL AND * THE LAST", symbols)
    print("start  stop  P(word)  fit")
    for word in words:
        print(f"{word.start:5.2f} {word.stop:5.2f} {word.probability:8.2f} {word.fit:4.2f} {word.text}")
    if output_path:
        duration = len(log_probs) * SECONDS_PER_FRAME
        text = format_webvtt(words) if output_path.lower().endswith(".vtt") else format_textgrid(words, duration)
        Path(output_path).write_text(text, "utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:2])
