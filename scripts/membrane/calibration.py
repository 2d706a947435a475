"""A temperature and score offsets, fitted to each network's held-out predictions."""

import copy
import functools
from typing import NamedTuple

import numpy as np
from proteins import Protein
from training_examples import MAX_SEQUENCE_LENGTH

from kbest.topology import Network, predict
from kbest.topology._kernels.baseline import MAX_FAR_RESIDUES
from kbest.topology.chains import replace_chain
from kbest.topology.labels import HELIX
from kbest.topology.models import get_graph

TOPOLOGY_COUNT = 12  # per protein; the offsets are too small to promote a lower rank
OFFSETS = sorted(np.linspace(-3, 3, 61).round(1).tolist(), key=abs)
# Caps the shrinkage of barrel loop scores at its training maximum, so that very long proteins get no false barrels.
BARREL_LOOP_FLOOR = MAX_FAR_RESIDUES / MAX_SEQUENCE_LENGTH
# Columns are topology categories. Rows indicate: a signal peptide, no feature, strands, helices.
_SIGNAL, _GLOBULAR, _BARREL, _HELICAL = _CATEGORIES = np.array(
    [[0, 1, 0, 1, 0, 1], [1, 0, 0, 0, 0, 0], [0, 0, 0, 0, 1, 1], [0, 0, 1, 1, 0, 0]], bool
)


class ErrorRates(NamedTuple):
    """The target false positive rates."""

    signals: float  # predicted for globular proteins
    helices: float  # predicted for globular proteins
    barrels: float  # among the proteins that have no helix


class Calibration(NamedTuple):
    scale: float = 1.0  # the inverse temperature
    signal: float = 0.0  # added to the paths that have a signal peptide
    globular: float = 0.0  # added to those that have no signal peptide, helix or strand
    barrel: float = 0.0  # added to those of a barrel
    helix: float = 0.0  # added for each helix

    def apply(self, network: Network) -> Network:
        """Return a calibrated copy of `network`. Its probabilities are still exact posteriors."""
        calibrated = apply_temperature(network, self.scale)
        chain = calibrated.chain
        is_barrel = np.array(["barrel" in name for name in chain.states])
        before_any_helix = np.array([name[2:] in ("first", "tail") for name in chain.states])
        is_helix, (sources, targets) = np.array(chain.labels) == HELIX, chain.edges
        calibrated.chain = replace_chain(
            chain,
            chain.edge_scores + self.helix * (is_helix[targets] & ~is_helix[sources]),
            start=chain.start + self.signal * (np.array(chain.labels) == "n") + self.barrel * is_barrel,
            end=chain.end + self.globular * before_any_helix,
        )
        loops = chain.columns[[name.endswith("barrel.far") for name in chain.states]]
        calibrated.far_floors = np.isin(network.far_columns, loops) * np.float32(BARREL_LOOP_FLOOR)
        return calibrated


def apply_temperature(network: Network, scale: float) -> Network:
    """Scale all scores except a barrel's, whose many paths would otherwise dominate the posterior."""
    chain, weights, result = network.chain, network.weights, copy.copy(network)
    helical = get_graph(network).components[0].states
    is_barrel = ~np.isin(range(weights.output.shape[1]), chain.columns[helical])
    loops = [column for column in network.far_columns if not is_barrel[column]]

    def scale_scores(scores: np.ndarray) -> np.ndarray:
        deviations = scores - scores[:, loops].mean(axis=1, keepdims=True)
        return (scale * scores + (1 - scale) * is_barrel * deviations).astype(np.float32)

    edge_scores = np.where(np.isin(chain.edges[0], helical), scale, 1) * chain.edge_scores
    result.chain = replace_chain(chain, edge_scores, start=scale * chain.start)
    result.weights = weights._replace(output=scale_scores(weights.output), emissions=scale_scores(weights.emissions))
    return result


class Calibrator:
    """Fits a `Calibration`. `networks[f]` must have been trained without fold f."""

    def __init__(
        self,
        networks: dict[int | None, Network],
        proteins: list[Protein],
        initial: Calibration,
        target_rates: ErrorRates,
    ) -> None:
        self._networks, self._proteins, self._initial, self._target_rates = networks, proteins, initial, target_rates
        self._get_category_scores = functools.cache(self._compute_category_scores)

    def fit(self, folds: list[int]) -> Calibration:
        """Return the initial calibration with its signal, globular and barrel offsets fitted to the target rates."""
        globular, secreted = (
            np.concatenate([self._get_category_scores(fold, category) for fold in folds])
            for category in ("globular", "secreted")
        )
        best, offsets = np.concatenate([globular, secreted]), np.zeros(3)

        def compute_rate_error(offset_index: int, offset: float) -> float:
            offsets[offset_index] = offset
            categories = (best + offsets @ _CATEGORIES[:3]).argmax(axis=1)
            globular_categories = categories[: len(globular)]
            rates = (
                _SIGNAL[globular_categories].mean(),
                _HELICAL[globular_categories].mean(),
                _BARREL[categories].mean(),
            )
            return abs(rates[offset_index] - self._target_rates[offset_index])

        for offset_index in 3 * (2, 1, 0):  # Coordinate descent: each offset also affects the other rates.
            offsets[offset_index] = min(OFFSETS, key=functools.partial(compute_rate_error, offset_index))
        names = "signal", "globular", "barrel"
        adjusted = {
            name: getattr(self._initial, name) + offset for name, offset in zip(names, offsets.tolist(), strict=True)
        }
        return self._initial._replace(**adjusted)

    def _select_proteins(self, fold: int, category: str) -> list[Protein]:
        return [protein for protein in self._proteins if protein.fold == fold and protein.category == category]

    def _compute_category_scores(self, fold: int, category: str) -> np.ndarray:
        """Return the log probability of each protein's best topology in each category."""
        network, proteins = self._initial.apply(self._networks[fold]), self._select_proteins(fold, category)
        best = np.full((len(proteins), _CATEGORIES.shape[1]), 1e-300)
        for row, protein in zip(best, proteins, strict=True):
            prediction = predict(protein.sequence, model=network, alternatives=TOPOLOGY_COUNT - 1)
            for topology in (prediction, *prediction.alternatives):
                category_index = topology.signal_peptide + (4 if topology.strands else 2 * bool(topology.helices))
                row[category_index] = max(row[category_index], topology.probability)
        return np.log(best)
