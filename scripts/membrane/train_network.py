"""Trains a network as a conditional random field, with PyTorch.

The loss of a protein is -log P(the path satisfies its mask). Its gradient with respect to the scores is the difference
of the unconstrained and masked `Chain.expected_counts`, which PyTorch backpropagates. A distillation target replaces
the masked counts.
"""

import numpy as np
import torch
from architecture import select_far_self_loops, select_far_states
from augmentation import AugmentedExample, Augmenter
from Bio.SeqUtils.ProtParamData import kd as HYDROPATHY
from torch import Tensor, nn
from training_examples import Example, TrainingConfig, sample_epoch

import kbest
from kbest.topology._kernels.baseline import (
    CONTEXT_LAYER,
    MAX_FAR_RESIDUES,
    MAX_SIGNAL_LENGTH,
    compute_position_features,
)
from kbest.topology.chains import replace_chain
from kbest.topology.labels import SIGNAL_LABELS
from kbest.topology.network import Network, Weights

BATCH_SIZE = 16
WARMUP_STEPS = 40
EMBEDDING_DROPOUT = 0.35
MAX_POOLING_SCALE = 0.3  # a channel's maximum is larger than its mean


def train_network(chain: kbest.Chain, examples: list[Example], config: TrainingConfig, seed: int) -> Network:
    """Train a network on `chain`. It has a `projection` if the examples have embeddings."""
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    torch.set_flush_denormal(True)  # Denormal posteriors would slow every matrix product.
    trainable, augmenter = TrainableNetwork(chain, config, examples), Augmenter(examples, config.source_flag_rate, rng)
    optimisers = _create_optimisers(trainable, config)
    batches = sum(config.sample_counts.values()) // BATCH_SIZE
    steps = config.epochs * batches

    def compute_rate_factor(step: int) -> float:
        return min(1, (step + 1) / WARMUP_STEPS, 1.5 * (1 - step / steps) + 0.02)

    schedules = [torch.optim.lr_scheduler.LambdaLR(optimiser, compute_rate_factor) for optimiser in optimisers]
    mean_norm = np.inf
    for epoch in range(config.epochs):
        sampled, total = list(sample_epoch(examples, config.sample_counts, rng)), 0.0
        for batch in np.array_split(rng.permutation(len(sampled)), batches):
            trainable.zero_grad()
            total += trainable.backward([augmenter.augment(*sampled[index]) for index in batch])
            norm = float(nn.utils.clip_grad_norm_(trainable.parameters(), 1.5 * mean_norm))
            mean_norm = norm if mean_norm == np.inf else 0.95 * mean_norm + 0.05 * min(norm, 2 * mean_norm)
            for stepper in (*optimisers, *schedules):
                stepper.step()
        print(f"  epoch {epoch + 1}: loss {total / len(sampled):.3f}", flush=True)
    return trainable.to_network()


def _create_optimisers(trainable: TrainableNetwork, config: TrainingConfig) -> list[torch.optim.Optimizer]:
    """Return Muon for the hidden layers, where it converges faster, and AdamW for the other parameters."""
    rate, decay = config.learning_rate, config.weight_decay
    others = [parameter for name, parameter in trainable.named_parameters() if not name.startswith("filters")]
    matrices, vectors = ([p for p in others if (p.ndim > 1) == is_matrix] for is_matrix in (True, False))
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0}]
    return [
        torch.optim.AdamW(groups, rate, (0.9, 0.99), weight_decay=decay),
        torch.optim.Muon([*trainable.filters], rate, decay, adjust_lr_fn="match_rms_adamw"),
    ]


class TrainableNetwork(nn.Module):
    """`Network.scores` for a batch, parameterized in bases that share weights among similar residues and states."""

    def __init__(self, chain: kbest.Chain, config: TrainingConfig, examples: list[Example]) -> None:
        super().__init__()
        c, columns = config.channels, np.asarray(chain.columns)
        self.chain, self._dropout = chain, config.dropout
        self._residue_basis, self._column_basis = _build_residue_basis(), _build_column_basis(chain)
        self._far = np.unique(columns[select_far_states(chain)]).tolist()
        self._centring_matrix = (1 / len(self._far) - torch.eye(len(self._far))) @ torch.eye(columns.max() + 1)[
            self._far
        ]
        self._signal = np.unique(columns[np.isin(chain.labels, list(SIGNAL_LABELS))])
        self._is_trainable_edge = torch.tensor(~select_far_self_loops(chain))

        def create_parameter(scale: float, *shape: int) -> nn.Parameter:
            return nn.Parameter(scale * torch.randn(shape))

        self.residues = create_parameter(0.25, self._residue_basis.shape[1], c)
        self.uniprot = create_parameter(0.1, c)  # UniProt's helices are mostly predicted and lack the marginal ones.
        self.places = create_parameter(0.25, 9, c)
        self.filters = nn.ParameterList(create_parameter(0.7 / (3 * c) ** 0.5, 3 * c, c) for _ in range(config.layers))
        self.biases = create_parameter(0, config.layers * c)
        self.context = create_parameter(0.01, 2 * c, c)
        self.output = create_parameter(0.02, c, len(self._column_basis))
        self.output_bias = create_parameter(0, self._column_basis.shape[1])
        self.edges = create_parameter(0, len(chain.edge_scores))
        self.projection = None
        if examples[0].embeddings is not None:
            sample = torch.tensor(np.concatenate([example.embeddings[::10] for example in examples])).float()
            self._mean, self._scale = sample.mean(0), 0.25 / sample.std(0)
            self.projection = create_parameter(0.05, sample.shape[1], c)
        # Sampling dropout masks is slower than the layers, so each batch takes a slice of precomputed ones.
        dropout_shapes = [(config.dropout, c)] + (
            [] if self.projection is None else [(EMBEDDING_DROPOUT, len(self._mean))]
        )
        self._dropout_masks = {
            (rate, width): nn.functional.dropout(torch.ones(1 << 16, width), rate) for rate, width in dropout_shapes
        }

    def compute_weights(self) -> Weights:
        c = self.context.shape[1]
        return Weights(
            residues=self._residue_basis @ self.residues,
            places=self.places,
            filters=torch.stack([*self.filters]),
            biases=self.biases.view(-1, c),
            context=self.context * torch.tensor([1, MAX_POOLING_SCALE]).repeat_interleave(c)[:, None],
            output=self.output @ self._column_basis,
            emissions=self.output_bias.expand(len(self._residue_basis), -1),
        )

    def to_network(self) -> Network:
        weights, projection = self.compute_weights(), None
        if self.projection is not None:
            projection = (self._scale[:, None] * self.projection).detach()
            weights = weights._replace(residues=weights.residues - self._mean @ projection)
        arrays = Weights(*(tensor.detach().numpy().copy() for tensor in weights))
        return Network(self._build_current_chain(), arrays, far_columns=self._far, projection=projection)

    def forward(self, batch: list[AugmentedExample]) -> tuple[Tensor, list[slice]]:
        """Return the concatenated scores, padded so that no filter spans two proteins, and each protein's slice."""
        weights, gap = self.compute_weights(), 2 ** (len(self.filters) - 1)
        lengths = np.array([len(item.codes) for item in batch])
        starts = np.cumsum(lengths + gap) - lengths - gap
        spans = [slice(start, start + n) for start, n in zip(starts.tolist(), lengths.tolist(), strict=True)]

        def pack_rows(blocks: list[np.ndarray]) -> Tensor:
            rows = np.zeros((spans[-1].stop + gap, blocks[0].shape[1]), blocks[0].dtype)
            for span, block in zip(spans, blocks, strict=True):
                rows[span] = block
            return torch.from_numpy(rows).float()

        one_hot = np.eye(len(weights.residues), dtype=np.float32)
        membership = pack_rows(
            [np.tile(row, (n, 1)) for row, n in zip(np.eye(len(batch), dtype=bool), lengths, strict=True)]
        )
        is_residue, sizes = membership.sum(1, keepdim=True), torch.tensor(lengths).float()
        hidden = pack_rows([np.hstack([one_hot[s.codes], compute_position_features(len(s.codes))]) for s in batch])
        hidden = hidden @ torch.cat([weights.residues, weights.places])
        hidden = hidden + membership @ torch.outer(
            torch.tensor([float(s.has_uniprot_flag) for s in batch]), self.uniprot
        )
        if self.projection is not None:
            embeddings = pack_rows([item.example.embeddings for item in batch]).sub_(self._mean)
            embeddings = self._apply_dropout(embeddings, EMBEDDING_DROPOUT)
            hidden = hidden + embeddings @ (self._scale[:, None] * self.projection) * is_residue
        for layer, (filters, bias) in enumerate(zip(weights.filters, weights.biases, strict=True)):
            if layer == CONTEXT_LAYER:
                max_indices = np.array([span.start + hidden.detach().numpy()[span].argmax(axis=0) for span in spans])
                summary = torch.cat(
                    [membership.T @ hidden / sizes[:, None], hidden.gather(0, torch.tensor(max_indices))], 1
                )
                hidden = hidden + membership @ (summary @ weights.context)
            window = torch.cat([hidden.roll(2**layer, 0), hidden, hidden.roll(-(2**layer), 0)], 1)
            update = torch.addmm(bias, window, filters).relu_()
            hidden = torch.addcmul(hidden, update, self._apply_dropout(is_residue.expand_as(update), self._dropout))
        scores = torch.addmm(self.output_bias, hidden, weights.output)
        far = torch.addmm(self.output_bias[self._far], hidden, weights.output[:, self._far])
        shrinkage = membership @ (1 - MAX_FAR_RESIDUES / sizes).clamp(min=0)[:, None]
        return scores.addmm_(far * shrinkage, self._centring_matrix), spans

    def backward(self, batch: list[AugmentedExample]) -> float:
        """Accumulate the gradient of the weighted losses, set each `loss`, and return the masked examples' total."""
        scores, spans = self(batch)
        chain, weights = self._build_current_chain(), np.array([item.weight for item in batch])
        xs = [scores.detach().numpy()[span].copy() for span in spans]
        for x in xs:
            x[MAX_SIGNAL_LENGTH:, self._signal] = -np.inf
        unconstrained = chain.expected_counts(xs, weights=weights, threads=1)
        labelled = [index for index, item in enumerate(batch) if item.mask is not None]
        masks = [batch[index].mask for index in labelled]
        masked = chain.expected_counts(
            [xs[i] for i in labelled], constraints=masks, weights=weights[labelled], threads=1
        )
        score_gradients, edge_gradients = (
            np.zeros(scores.shape, np.float32),
            unconstrained.transitions - masked.transitions,
        )
        target_counts = dict(zip(labelled, masked.emissions, strict=True))
        for index, (item, span) in enumerate(zip(batch, spans, strict=True)):
            if distillation_target := item.example.distillation_target:
                target_counts[index] = torch.from_numpy(distillation_target.columns).float().numpy() * np.float32(
                    item.weight
                )
                edge_gradients -= item.weight * distillation_target.edges
            np.subtract(
                unconstrained.emissions[index], target_counts[index], out=score_gradients[span], casting="same_kind"
            )
        gradients = torch.from_numpy(score_gradients), torch.tensor(edge_gradients).float() * self._is_trainable_edge
        torch.autograd.backward([scores, self.edges], gradients)
        losses = unconstrained.log_likelihoods[labelled] - masked.log_likelihoods
        for index, loss in zip(labelled, losses, strict=True):
            batch[index].example.loss = loss
        return float(weights[labelled] @ losses)

    def _build_current_chain(self) -> kbest.Chain:
        return replace_chain(self.chain, self.chain.edge_scores + self.edges.detach().numpy())

    def _apply_dropout(self, values: Tensor, rate: float) -> Tensor:
        if not self.training:
            return values
        mask_pool = self._dropout_masks[rate, values.shape[1]]
        start = int(torch.randint(len(mask_pool) - len(values), ()))
        return values * mask_pool[start : start + len(values)]


def _build_residue_basis() -> Tensor:
    """Return each residue's chemical features and one-hot identity. An ambiguous residue is all zeros."""
    residues, classes = kbest.PROTEIN.symbols, {"KR": 2.0, "DE": 2.0, "FWY": 1.5, "P": 2.0, "GAS": 1.5}
    chemistry = np.array(
        [[HYDROPATHY[a] / 3, *(size * (a in members) for members, size in classes.items())] for a in residues]
    )
    basis = np.hstack([chemistry - chemistry.mean(axis=0), 0.7 * np.eye(len(residues))])
    return torch.tensor(np.pad(basis, ((0, 1), (0, 0)))).float()


def _build_column_basis(chain: kbest.Chain) -> Tensor:
    """Return each score column's features: its label, its position in the segment, and its identity."""
    features = []
    for state in np.unique(np.asarray(chain.columns), return_index=True)[1]:
        name = chain.states[state]
        label, suffix = name[0], name.split(".")[-1]
        category = label + "barrel" * ("barrel" in name)
        features.append({("label", category): 0.1, ("own", name): 0.1 if label == "c" else 0.05})
        if label == "M" and not suffix.startswith("core"):
            features[-1]["depth", suffix] = 0.1
        elif label == "B":
            features[-1]["face", str(int(suffix) % 2)] = 0.1
        elif label in "io" and name[-1].isdigit():
            features[-1]["near the membrane", category] = 0.1
    keys = sorted(set().union(*features))
    return torch.tensor([[column_features.get(key, 0.0) for column_features in features] for key in keys])
