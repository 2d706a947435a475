"""Averages the log scores of several models into one network.

A single network is overconfident about the orientation of small proteins. Averaging reduces that.
"""

import numpy as np
from architecture import select_far_self_loops

import kbest
from kbest.topology import Network
from kbest.topology.chains import convert_to_chain, replace_chain
from kbest.topology.network import Weights

HMM_WEIGHT = 0.35


def blend_with_hmm(network: Network, hmm: kbest.HMM, hmm_weight: float = HMM_WEIGHT) -> Network:
    """Return the weighted average of `network` and `hmm`, whose states must be the network's first states.

    The HMM has no barrel, so barrel states keep their transitions and their scores relative to the long loops.
    """
    network_chain, hmm_chain, weights = network.chain, convert_to_chain(hmm), network.weights
    if network_chain.states[: hmm.n_states] != hmm.states:
        raise ValueError("network.chain.states must start with hmm.states: train both on the same graph")
    # A network's long loops have self-loop score 0, so the HMM's self-loop scores move to the emissions.
    self_loop_scores, tail = np.zeros(hmm.n_states), hmm.states.index("i.tail")
    self_loop_scores[hmm_chain.edges[0][select_far_self_loops(hmm_chain)]] = hmm_chain.edge_scores[
        select_far_self_loops(hmm_chain)
    ]
    hmm_edge_scores = dict(
        zip(
            zip(*hmm_chain.edges, strict=True),
            hmm_chain.edge_scores - self_loop_scores[hmm_chain.edges[1]],
            strict=True,
        )
    )
    edge_scores = [
        hmm_edge_scores.get(edge, score)
        for edge, score in zip(zip(*network_chain.edges, strict=True), network_chain.edge_scores, strict=True)
    ]
    log_odds = np.log(hmm.emissions / hmm.emissions[tail]).T + self_loop_scores - self_loop_scores[tail]
    emissions = np.zeros_like(weights.emissions)
    # An unknown residue scores as the average globular residue.
    emissions[:, network_chain.columns[: hmm.n_states]] = np.vstack([log_odds, hmm.emissions[tail] @ log_odds])

    def interpolate_scores(network_scores: np.ndarray, hmm_scores: np.ndarray | float) -> np.ndarray:
        return (1 - hmm_weight) * network_scores + hmm_weight * hmm_scores

    is_barrel = ~np.isin(range(emissions.shape[1]), network_chain.columns[: hmm.n_states])
    loops = [column for column in network.far_columns if not is_barrel[column]]

    def blend_columns(scores: np.ndarray, hmm_scores: np.ndarray | float) -> np.ndarray:
        relative_scores = scores - scores[:, loops].mean(axis=1, keepdims=True)
        return interpolate_scores(scores, hmm_scores + is_barrel * relative_scores)

    start = interpolate_scores(network_chain.start, np.append(hmm_chain.start, network_chain.start[hmm.n_states :]))
    return Network(
        replace_chain(network_chain, interpolate_scores(network_chain.edge_scores, np.array(edge_scores)), start=start),
        weights._replace(
            output=blend_columns(weights.output, 0), emissions=blend_columns(weights.emissions, emissions)
        ),
        far_columns=network.far_columns,
    )


def average_networks(networks: list[Network]) -> Network:
    """Return the mean of equally shaped networks with a `projection`. Each member has its own block of channels."""
    members = Weights(*map(np.array, zip(*(network.weights for network in networks), strict=True)))
    count, c = len(networks), networks[0].weights.residues.shape[1]

    def build_block_diagonal(matrices: np.ndarray) -> np.ndarray:
        """Convert (members, ..., blocks * c, c) to (..., blocks * members * c, members * c)."""
        blocks = matrices.reshape(*matrices.shape[:-2], -1, c, c)
        joined = np.einsum("m...bij,mn->...bminj", blocks, np.eye(count))
        return joined.reshape(*matrices.shape[1:-2], -1, count * c)

    weights = Weights(
        residues=np.hstack(members.residues),
        places=np.hstack(members.places),
        filters=build_block_diagonal(members.filters),
        biases=np.hstack(members.biases),
        context=build_block_diagonal(members.context),
        output=np.vstack(members.output) / count,
        emissions=members.emissions.mean(axis=0),
    )
    chain = replace_chain(networks[0].chain, np.mean([network.chain.edge_scores for network in networks], axis=0))
    projection = np.hstack([network.projection for network in networks])
    return Network(chain, weights, far_columns=networks[0].far_columns, projection=projection)
