"""Train a small tagger with a CRF layer, and list its best legal BIO tag sequences. Requires PyTorch."""

import torch
from torch.nn.utils.rnn import pad_sequence

from kbest.torch import CRF

TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
# Each sentence with its tags. An unknown tag is "?".
TRAINING = [
    ("Paris Hilton left", "B-PER I-PER O"),
    ("Ada left Paris", "B-PER O B-LOC"),
    ("Paris is far from New York", "B-LOC O O O B-LOC I-LOC"),
    ("Ada York is far from Paris", "B-PER I-PER O O O ?"),
    ("Hilton left York", "? O B-LOC"),
]
WORDS = sorted({word for sentence, _ in TRAINING for word in sentence.split()})


def encode_lines(lines, names):
    """Return a padded batch of indices into `names`. Padding and "?" are -1."""
    rows = [torch.tensor([-1 if item == "?" else names.index(item) for item in line.split()]) for line in lines]
    return pad_sequence(rows, batch_first=True, padding_value=-1)


def train_tagger():
    torch.manual_seed(0)
    network = torch.nn.Embedding(len(WORDS), len(TAGS))  # Any network works. Its scores need no softmax.
    crf = CRF.from_tag_names(TAGS, batch_first=True)
    sentences, tag_lines = zip(*TRAINING, strict=True)
    words, tags = encode_lines(sentences, WORDS), encode_lines(tag_lines, TAGS)
    optimiser = torch.optim.SGD([*network.parameters(), *crf.parameters()], lr=0.2, weight_decay=0.1)
    for _ in range(100):
        optimiser.zero_grad()
        loss = -crf(network(words.clamp(min=0)), tags, mask=words >= 0)
        loss.backward()
        optimiser.step()
    return network, crf


if __name__ == "__main__":
    network, crf = train_tagger()
    sentence = "Paris Hilton left New York"
    emissions = network(encode_lines([sentence], WORDS))
    best = crf.topk(emissions, 5)
    print("", *sentence.split(), sep="\t")
    for tags, probability in zip(best.tags[:, 0], best.log_probabilities[:, 0].exp(), strict=True):
        print(f"{probability:.3f}", *(TAGS[tag] for tag in tags), sep="\t")

    (constrained_tags,) = crf.decode(emissions, tags=encode_lines(["B-LOC ? ? ? ?"], TAGS))
    print("if Paris is a location:", *(TAGS[tag] for tag in constrained_tags))
