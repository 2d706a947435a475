"""Named entities with exact probabilities, from a pretrained tagger. Requires PyTorch and transformers.

python examples/entities.py "A sentence to tag"
"""

import sys

import torch
from transformers import AutoModelForTokenClassification, AutoTokenizer

import kbest

MODEL_NAME = "dslim/bert-base-NER"  # MIT licence; trained on CoNLL-2003
DEFAULT_TEXT = "We visited Rome Paris and Berlin with Victoria Jordan ."


def compute_word_scores(words):
    """Return the logits of each word's first piece, and the names of the tags."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME)
    network = AutoModelForTokenClassification.from_pretrained(MODEL_NAME)
    tokens = tokenizer(words, is_split_into_words=True, return_tensors="pt")
    with torch.no_grad():
        logits = network(**tokens).logits[0]
    return logits[[tokens.word_ids().index(index) for index in range(len(words))]], network.config.id2label


def format_entities(path, words):
    return ", ".join(f"{' '.join(words[start:stop])} ({label})" for label, start, stop in path.segments if label != "O")


if __name__ == "__main__":
    words = (sys.argv[1] if len(sys.argv) > 1 else DEFAULT_TEXT).split()
    scores, tag_names = compute_word_scores(words)
    paths = kbest.tagging.build_chain(tag_names).decode(scores, 3)

    print("The entities of the best tag sequence:")
    for (label, start, stop), probability in zip(paths[0].segments, paths[0].segment_probabilities, strict=True):
        if label != "O":
            print(f"  {probability:.3f}  {label:<5}{' '.join(words[start:stop])}")
    print("The best tag sequences:")
    for path in paths:
        print(f"  {path.probability:.3f}  {format_entities(path, words)}")
