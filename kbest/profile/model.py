"""`Profile`, the public interface to alignment, search and export."""

import os
from functools import cached_property

import numpy as np

from kbest._pickling.versioning import export_from
from kbest._support.checks import check_choice
from kbest.io.hmmer import is_hmmer_name, write_hmmer_model
from kbest.io.output import open_output
from kbest.models.hmm import HMM
from kbest.profile.alignments import Alignments, align_query
from kbest.profile.architecture import StateMap
from kbest.profile.exporting import to_hmmer_model
from kbest.profile.filtering import HmmerFilter
from kbest.profile.options import FILTERS, MODES, Cutoff, Filter, Mode, Strand
from kbest.profile.parameters import ProfileParameters
from kbest.profile.ranking import Hit
from kbest.profile.records import Sequences, Text, parse_query
from kbest.profile.scoring import Scorer
from kbest.profile.searching import search_database
from kbest.profile.strands import orient_sequence, resolve_strands


@export_from("kbest.profile")
class Profile(ProfileParameters):
    """A profile HMM with `len(profile)` match columns. Its arrays are read-only, and it is thread-safe.

    Use `build` or `load` to create one from a file. In every method, the gaps `-` and `.` of a sequence are not
    scored, a final `*` is a stop codon, and positions index the sequence as given.

    Parameters
    ----------
    match : array_like of shape (length, symbols)
        The emission probabilities of the match states.
    transitions : array_like of shape (length + 1, 3, 3)
        The probabilities by node, source and target, in the order match, insert, delete. The match state of node 0
        is the begin state, and the one after the last node is the end state.
    alphabet : Alphabet
        Its symbols must be single ASCII characters.
    background : array_like of shape (symbols,), optional
        The emissions of insert and flank states. By default, those of Swiss-Prot for proteins, else uniform.
    name : str, default "profile"
        The name in output.
    columns : array_like of shape (length,), optional
        The 0-based column of each match state in the source alignment.
    metadata : mapping, optional
        The optional fields of a HMMER file, such as "accession", "description" and the "gathering" cutoffs.

    Raises
    ------
    ValueError
        If a shape is wrong, a distribution does not sum to 1, or an insert state is connected to a delete state.

    Examples
    --------
    >>> family = kbest.profile.build(["MKWVCHFYDE", "MKWICHFYDE"])
    >>> best = family.align("GGMKW--VCHFYDEGG")[0]
    >>> best.start, best.stop, best.sequence_row
    (2, 14, 'MKWVCHFYDE')
    >>> [(hit.id, hit.significant) for hit in family.search({"a": "GSGSGS", "b": "MKWVCHFYDE"})]
    [('b', True), ('a', False)]
    """

    @classmethod
    def from_hmm(cls, hmm: HMM, name: str = "profile") -> Profile:
        """Convert the result of `Profile.hmm("global")` back to a profile.

        Parameters
        ----------
        hmm : HMM
            A model with the states of a global profile HMM.
        name : str, default "profile"
            The name of the profile.

        Returns
        -------
        Profile

        Raises
        ------
        ValueError
            If `hmm` has other states, or its insert states differ in their emissions.
        """
        states = StateMap(max(1, hmm.n_states // 3), "global")
        if not isinstance(hmm, HMM) or list(hmm.states) != states.names or hmm.alphabet is None or hmm.end is None:
            raise ValueError("the model is not a profile: its states must be M1.., I0.. and D1..")
        length = hmm.n_states // 3
        inserts = hmm.emissions[length : states.n_emitting]
        if not np.allclose(inserts, inserts[0]):
            raise ValueError("the model is not a profile: its insert states must have equal emissions")
        transitions = states.arrange_by_node(hmm, hmm.start, hmm.edge_probabilities, hmm.end)
        return cls(hmm.emissions[:length], transitions, alphabet=hmm.alphabet, background=inserts[0], name=name)

    def __repr__(self) -> str:
        return f"<Profile {self.name!r}: {len(self)} match columns>"

    def align(
        self,
        sequence: Text,
        k: int | None = None,
        *,
        mode: Mode = "local",
        strand: Strand = "both",
        within: float | None = None,
        local: bool = False,
    ) -> Alignments:
        """Return the k most probable alignments of one domain. For all domains, see `align_domains`.

        Parameters
        ----------
        sequence : str or bytes
            The sequence to align.
        k : int, optional
            The maximum number of alignments. By default 1, or all that `within` admits.
        mode : {"local", "global"}, default "local"
            "global" aligns the profile and the sequence from end to end.
        strand : {"both", "+", "-"}, default "both"
            For DNA. "both" selects the strand that has the best alignment.
        within : float, optional
            The maximum score difference from the best alignment, in nats.
        local : bool, default False
            Return only alternatives that differ from the best alignment in one interval.

        Returns
        -------
        Alignments
            In descending order of probability.

        Raises
        ------
        InvalidInputError
            If `sequence` has no residues, has an unknown symbol, or is DNA for a protein profile.
        ValueError
            If an option is invalid.
        """
        query, strands = parse_query(sequence, self.alphabet), resolve_strands(strand, self.alphabet)
        if len(strands) > 1:
            oriented = [orient_sequence(query.residues, sign) for sign in strands]
            results = self.hmm(mode).decode_batch(oriented, on_error="return")
            strands = strands[np.argmax([-np.inf if isinstance(x, Exception) else x[0].score for x in results])]
        return align_query(self, query, None, strands, k, mode=mode, within=within, local=local)

    def align_domains(
        self,
        sequence: Text,
        k: int | None = None,
        *,
        strand: Strand = "both",
        within: float | None = None,
        local: bool = False,
    ) -> list[Alignments]:
        """Return the k most probable alignments of each domain that `search` reports.

        A domain's alignments extend about one profile length beyond its best one, and at most halfway to the next.

        Parameters
        ----------
        sequence, k, within, local
            As in `align`.
        strand : {"both", "+", "-"}, default "both"
            The strands of DNA to search.

        Returns
        -------
        list of Alignments
            One for each domain, in the order of the sequence. Empty if there is no domain.

        Raises
        ------
        InvalidInputError, ValueError
            As in `align`.
        """
        query, strands = parse_query(sequence, self.alphabet), resolve_strands(strand, self.alphabet)
        regions = self._scorer.score_batch([query.residues], "local", strands, domains=True).regions.get(0, [])
        return [
            align_query(self, query, (start, stop), sign, k, within=within, local=local)
            for start, stop, sign, _ in regions
        ]

    def log_odds(self, sequence: Text, *, mode: Mode = "local", strand: Strand = "both") -> float:
        """Return the score of one sequence.

        Parameters
        ----------
        sequence : str or bytes
            The sequence to score.
        mode, strand
            As in `search`.

        Returns
        -------
        float
            The `bits` that `search` would report.

        Raises
        ------
        InvalidInputError, ValueError
            As in `align`.
        """
        check_choice("mode", mode, MODES)
        residues = parse_query(sequence, self.alphabet).residues
        return self._scorer.score_batch([residues], mode, resolve_strands(strand, self.alphabet)).bits.item()

    def search(
        self,
        sequences: Sequences,
        *,
        mode: Mode = "local",
        strand: Strand = "both",
        domains: bool = False,
        filter: Filter = "none",
        expected_members: float | None = None,
        cutoff: Cutoff | None = None,
        max_evalue: float | None = None,
        threads: int | None = None,
    ) -> list[Hit]:
        """Score and rank the sequences of a database.

        A score sums over all alignments of any number of domains, and is corrected for biased composition.

        Parameters
        ----------
        sequences : mapping or iterable
            Sequences, (name, sequence) pairs or Biopython records. They are read once, lazily.
        mode : {"local", "global"}, default "local"
            "global" aligns from end to end, and excludes `domains`, `filter` and `cutoff`.
        strand : {"both", "+", "-"}, default "both"
            The strands of DNA to search.
        domains : bool, default False
            Fill the `domains` of each hit.
        filter : {"none", "hmmer"}, default "none"
            "hmmer" scores and returns only the sequences that pass HMMER's filters.
        expected_members : float, optional
            A hit is `significant` from `significance.threshold(len(sequences), expected_members)` bits.
        cutoff : {"gathering", "trusted", "noise"}, optional
            Return only the sequences and domains that reach this cutoff of the model, as `hmmsearch --cut_ga`,
            `--cut_tc` and `--cut_nc` do. They are all `significant`. It excludes `expected_members`.
        max_evalue : float, optional
            Return only the sequences with at most this E-value, as `hmmsearch -E` does.
        threads : int, optional
            The number of threads. By default, one per core.

        Returns
        -------
        list of Hit
            In descending order of `bits`.

        Raises
        ------
        InvalidInputError
            If a sequence is invalid. `index` identifies it.
        ValueError
            If an option is invalid, or the model lacks the `cutoff`.
        """
        strands = resolve_strands(strand, self.alphabet)
        check_choice("filter", filter, FILTERS)
        if mode == "global" and (domains or filter != "none" or cutoff):
            raise ValueError("domains, filter and cutoff require mode='local'")
        hmmer_filter = self._hmmer_filter if filter == "hmmer" else None
        return search_database(
            self._scorer, hmmer_filter, sequences, mode, strands, domains, expected_members, cutoff, max_evalue, threads
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the profile to a file that `load` reads.

        Parameters
        ----------
        path : str or path-like
            A name that ends in .hmm, or in .hmm.gz or the like, selects HMMER's format. Any other selects the JSON
            of the global HMM, which has every probability but no `metadata`, and which `kbest.load` also reads.

        Raises
        ------
        ValueError
            If HMMER's format cannot represent the alphabet or the background.
        OSError
            If the file cannot be written.
        """
        if is_hmmer_name(path):
            with open_output(path) as output:
                write_hmmer_model(to_hmmer_model(self._scorer), output)
        else:
            self.hmm("global").save(path)

    @cached_property
    def _scorer(self) -> Scorer:
        return Scorer(self)

    @cached_property
    def _hmmer_filter(self) -> HmmerFilter:
        return HmmerFilter(self._scorer)
