"""The CRF layer."""

import functools
import itertools
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual

from kbest._pickling.versioning import export_from
from kbest._support.checks import as_integer
from kbest._support.limits import require_memory
from kbest.tagging import OUTSIDE_LABEL, TagNames, parse_tag_names
from kbest.torch._autograd import FORWARD_MODE_MESSAGE, LogLikelihoodFunction, to_result_tensor
from kbest.torch._batch import PackedBatch, TransitionScores, constrain_scores
from kbest.torch._constraints import ConstraintTensor, apply_constraint, create_constraint
from kbest.torch._likelihood import LogLikelihood, Reduction

_CONSTRAINT_NAMES = ("allowed_first", "allowed", "allowed_last")  # In the order of `TransitionScores`.


@export_from("kbest.torch")
class TopK(NamedTuple):
    """The result of `CRF.topk`: tag sequences in descending order of score.

    Attributes
    ----------
    tags : Tensor of shape (k, *mask.shape)
        The tags of each rank: -1 at padding, and throughout a sequence that has no path of that rank.
    scores : Tensor of shape (k, batch)
        The unnormalized log score of each path, or -inf where there is none.
    log_probabilities : Tensor of shape (k, batch)
        The log probability of each path, given the emissions and any `tags`.
    """

    tags: Tensor
    scores: Tensor
    log_probabilities: Tensor


@export_from("kbest.torch")
class CRF(nn.Module):
    """A linear-chain conditional random field, with the parameters and the interface of pytorch-crf's class.

    Parameters
    ----------
    num_tags : int
        The number of tags.
    batch_first : bool, default False
        Whether `emissions` has shape (batch, length, num_tags) instead of (length, batch, num_tags).
    allowed : array_like of bool, shape (num_tags, num_tags), optional
        `allowed[i, j]` says whether tag j may follow tag i. By default all transitions are allowed.
    allowed_first, allowed_last : array_like of bool, shape (num_tags,), optional
        Whether each tag may start, and end, a sequence.

    Raises
    ------
    ValueError
        If `num_tags` is below 1, or a constraint has the wrong shape or is not boolean.

    Notes
    -----
    The constraints are saved in `state_dict`. A checkpoint that lacks them, such as one of pytorch-crf, leaves them
    unchanged. Computation runs on the CPU in float64, on `torch.get_num_threads()` threads. Results are on the device
    of `emissions`, and have the promoted dtype of `emissions` and the parameters.

    Examples
    --------
    >>> import torch
    >>> crf = kbest.torch.CRF(2, batch_first=True, allowed=[[True, True], [False, True]])
    >>> crf.decode(torch.tensor([[[9.0, 0.0], [0.0, 9.0], [3.0, 0.0]]]))
    [[0, 1, 1]]
    """

    allowed: Tensor | None
    allowed_first: Tensor | None
    allowed_last: Tensor | None
    tag_names: tuple[str, ...] | None = None

    def __init__(
        self,
        num_tags: int,
        batch_first: bool = False,
        allowed: ArrayLike | Tensor | None = None,
        *,
        allowed_first: ArrayLike | Tensor | None = None,
        allowed_last: ArrayLike | Tensor | None = None,
    ) -> None:
        if as_integer(num_tags, "num_tags") < 1:
            raise ValueError(f"invalid number of tags: {num_tags}; num_tags must be at least 1")
        super().__init__()
        self.num_tags, self.batch_first = num_tags, batch_first
        self.start_transitions = nn.Parameter(torch.empty(num_tags))
        self.end_transitions = nn.Parameter(torch.empty(num_tags))
        self.transitions = nn.Parameter(torch.empty(num_tags, num_tags))
        for name, value in zip(_CONSTRAINT_NAMES, (allowed_first, allowed, allowed_last), strict=True):
            self._set_constraint(name, value)
        self.reset_parameters()

    @classmethod
    def from_tag_names(cls, tag_names: TagNames, batch_first: bool = False) -> Self:
        """Create a layer that allows only the legal sequences of BIO, BIOES or BILOU tags.

        Parameters
        ----------
        tag_names : sequence of str, or mapping from index to str
            As for `kbest.tagging.build_chain`.
        batch_first : bool, default False
            As for `CRF`.

        Returns
        -------
        CRF
            It has the attribute `tag_names`, which `decode_entities` requires.

        Raises
        ------
        ValueError
            If a name is not such a tag.
        """
        scheme = parse_tag_names(tag_names)
        constraints = {name: getattr(scheme, name) for name in _CONSTRAINT_NAMES}
        crf = cls(len(scheme.names), batch_first, **constraints)
        crf.tag_names = scheme.names
        return crf

    def reset_parameters(self) -> None:
        """Draw each parameter from the uniform distribution on [-0.1, 0.1]."""
        for parameter in (self.start_transitions, self.end_transitions, self.transitions):
            nn.init.uniform_(parameter, -0.1, 0.1)

    def extra_repr(self) -> str:
        """Return the text between the parentheses of the layer's `repr`."""
        return f"num_tags={self.num_tags}"

    @torch.compiler.disable
    def forward(
        self, emissions: Tensor, tags: Tensor, mask: Tensor | None = None, reduction: Reduction = "sum"
    ) -> Tensor:
        """Compute the log-likelihood of `tags`. Its negative is the loss.

        Parameters
        ----------
        emissions : Tensor of shape (length, batch, num_tags), or (batch, length, num_tags) with `batch_first`
            The unnormalized log score of each tag.
        tags : Tensor of shape `emissions.shape[:2]`, or boolean Tensor of shape `emissions.shape`
            The index of each tag, where a negative index means unknown; or a boolean tensor of the candidate tags.
            Unknown tags are summed out.
        mask : Tensor of shape `emissions.shape[:2]`, optional
            Positions where it is 0 are skipped, wherever they are. An empty sequence has log-likelihood 0.
        reduction : {"sum", "mean", "token_mean", "none"}, default "sum"
            "mean" divides the sum by the batch size, and "token_mean" by the number of non-padding positions.

        Returns
        -------
        Tensor of shape (), or (batch,) with `reduction="none"`
            It has a first derivative, in reverse mode only. If the emissions have overflowed, the value and the
            gradients are not finite, so that `torch.amp.GradScaler` skips the step.

        Raises
        ------
        ValueError
            If a shape, a dtype, a tag or `reduction` is invalid.
        NoPathError
            If the constraints allow no path of a sequence's length.
        InvalidInputError
            From `backward`, if the constraints forbid `tags`. Their log-likelihood is -inf.
        """
        if reduction not in ("none", "sum", "mean", "token_mean"):
            raise ValueError(f"invalid reduction: {reduction}; expected 'none', 'sum', 'mean' or 'token_mean'")
        inputs = emissions, *self._get_parameters()
        needs_gradients = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
        evaluate = functools.partial(self._evaluate_likelihood, reduction=reduction, needs_gradients=needs_gradients)
        return LogLikelihoodFunction.apply(evaluate, tags, mask, *inputs)[0]

    @torch.compiler.disable
    def decode(self, emissions: Tensor, mask: Tensor | None = None, *, tags: Tensor | None = None) -> list[list[int]]:
        """Find the best tag sequence of each input.

        Parameters
        ----------
        emissions, mask : Tensor
            As in `forward`.
        tags : Tensor, optional
            Known or candidate tags, as in `forward`. Only paths that agree with them are considered.

        Returns
        -------
        list of list of int
            For each sequence, the tag of each non-padding position.

        Raises
        ------
        InvalidInputError
            If `emissions` has the wrong shape, or a non-padding score is NaN or +inf.
        NoPathError
            If every path of a sequence has zero probability.
        """
        batch = self._pack_batch(emissions, mask, self._get_parameters(), tags)
        with batch.translate_errors():
            states = batch.chain.best_paths(batch.scores, **batch.options).states.tolist()
        offsets = itertools.accumulate(batch.mask.sum(axis=1).tolist(), initial=0)
        return [states[start:stop] for start, stop in itertools.pairwise(offsets)]

    @torch.compiler.disable
    def decode_entities(self, emissions: Tensor, mask: Tensor | None = None) -> list[list[tuple[str, int, int, float]]]:
        """Find the entities in the best tag sequence of each input, and the probability of each.

        Parameters
        ----------
        emissions, mask : Tensor
            As in `forward`.

        Returns
        -------
        list of list of (type, start, stop, probability)
            An entity runs from its first non-padding position in `emissions` through its last, `stop - 1`. Its
            probability is summed over all tag sequences that have an entity of that type with those boundaries.

        Raises
        ------
        ValueError
            If the layer was not created by `from_tag_names`.
        InvalidInputError, NoPathError
            As in `decode`.
        """
        if self.tag_names is None:
            raise ValueError("decode_entities requires the names of the tags: create the layer with from_tag_names")
        batch = self._pack_batch(emissions, mask, self._get_parameters())
        chain = parse_tag_names(self.tag_names).create_chain(*batch.parameters)
        with batch.translate_errors():
            results = chain.decode_batch(batch.scores, **batch.options)
        entities: list[list[tuple[str, int, int, float]]] = [[] for _ in batch.mask]
        for index, (best,) in zip(batch.sequence_indices, results, strict=True):
            positions = np.flatnonzero(batch.mask[index]).tolist()
            entities[index] = [
                (label, positions[start], positions[stop - 1] + 1, probability)
                for (label, start, stop), probability in zip(
                    best.segments, best.segment_probabilities.tolist(), strict=True
                )
                if label != OUTSIDE_LABEL
            ]
        return entities

    @torch.compiler.disable
    def topk(self, emissions: Tensor, k: int, mask: Tensor | None = None, *, tags: Tensor | None = None) -> TopK:
        """Find the k best tag sequences of each input.

        Parameters
        ----------
        emissions, mask, tags : Tensor
            As in `decode`.
        k : int
            The number of paths per sequence. The result has fewer rows if no sequence has k paths.

        Returns
        -------
        TopK
            It has no gradient. To get one, pass a row of its `tags` to `forward`.

        Raises
        ------
        InvalidInputError, NoPathError
            As in `decode`.
        """
        self._reject_tangents(emissions)
        batch = self._pack_batch(emissions, mask, self._get_parameters(), tags)
        with batch.translate_errors():
            log_z = batch.compute_log_z()
            results = batch.chain.decode_batch(batch.scores, k, **batch.options)
        k = max(map(len, results), default=1)
        require_memory(16.0 * k * batch.mask.size, "use a smaller k")
        states, scores = np.full((k, *batch.packed_mask.shape), -1), np.full((k, len(results)), -np.inf)
        for row, (paths, length) in enumerate(zip(results, batch.lengths.tolist(), strict=True)):
            states[: len(paths), row, :length], scores[: len(paths), row] = paths.states, paths.scores
        states = batch.unpack(states.transpose(1, 2, 0), -1).transpose(2, 0, 1)
        empty_scores = np.where(np.arange(k)[:, None] == 0, 0, -np.inf)  # An empty sequence has exactly one path.
        return TopK(
            torch.from_numpy(np.ascontiguousarray(states)).to(emissions.device),
            *(
                to_result_tensor(batch.unpack_totals(values, empty_scores), emissions, self.transitions)
                for values in (scores + batch.score_offsets, np.minimum(scores - log_z, 0))
            ),
        )

    @torch.compiler.disable
    def marginals(self, emissions: Tensor, mask: Tensor | None = None, *, tags: Tensor | None = None) -> Tensor:
        """Compute the posterior probability of each tag at each position.

        Parameters
        ----------
        emissions, mask, tags : Tensor
            As in `decode`.

        Returns
        -------
        Tensor of shape `emissions.shape`
            It is 0 at padding, and has no gradient.

        Raises
        ------
        InvalidInputError, NoPathError
            As in `decode`.
        """
        self._reject_tangents(emissions)
        batch = self._pack_batch(emissions, mask, self._get_parameters(), tags)
        with batch.translate_errors():
            log_z, counts = batch.compute_expected_counts(batch.scores)
            batch.raise_if_no_path(log_z)
        return to_result_tensor(batch.unpack(counts.emissions, 0), emissions, self.transitions)

    def _get_parameters(self) -> tuple[Tensor, ...]:
        return self.start_transitions, self.transitions, self.end_transitions

    def _reject_tangents(self, emissions: Tensor) -> None:
        if any(unpack_dual(tensor).tangent is not None for tensor in (emissions, *self._get_parameters())):
            raise NotImplementedError(FORWARD_MODE_MESSAGE)

    def _pack_batch(
        self, emissions: Tensor, mask: Tensor | None, parameters: tuple[Tensor, ...], tags: Tensor | None = None
    ) -> PackedBatch:
        constraints = [getattr(self, name) for name in _CONSTRAINT_NAMES]
        scores = TransitionScores(*map(apply_constraint, parameters, constraints, _CONSTRAINT_NAMES, strict=True))
        batch = PackedBatch(scores, emissions, mask, batch_first=self.batch_first)
        if tags is not None:
            batch.scores = constrain_scores(batch.scores, batch.pack_tags(tags))
        return batch

    def _evaluate_likelihood(
        self,
        tags: Tensor,
        mask: Tensor | None,
        emissions: Tensor,
        *parameters: Tensor,
        reduction: Reduction,
        needs_gradients: bool,
    ) -> LogLikelihood:
        batch = self._pack_batch(emissions, mask, parameters)
        return LogLikelihood(batch, tags, reduction, needs_gradients=needs_gradients)

    def _set_constraint(self, name: str, value: ArrayLike | Tensor | None) -> None:
        shape = (self.num_tags,) * (2 if name == "allowed" else 1)
        self.register_buffer(name, create_constraint(value, name, shape))

    def _get_constraints(self) -> dict[str, Tensor]:
        """Return the constraints as plain tensors, which load without kbest's private classes."""
        return {
            name: buffer.as_subclass(Tensor)
            for name, buffer in self.named_buffers(remove_duplicate=False)
            if name in _CONSTRAINT_NAMES
        }

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: value for name, value in self._get_constraints().items()})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        for name in _CONSTRAINT_NAMES:
            if prefix + name in state_dict:
                self._set_constraint(name, state_dict[prefix + name])
            if (constraint := getattr(self, name)) is not None:
                if not self.transitions.is_meta and not constraint.is_meta:
                    constraint = constraint.to(self.transitions.device)
                    setattr(self, name, constraint)
                state_dict[prefix + name] = constraint  # PyTorch passes a copy of the caller's dict.
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name, value in self._get_constraints().items():  # Copies are plain tensors, and 0.3 did not persist them.
            self.register_buffer(name, value.as_subclass(ConstraintTensor))
