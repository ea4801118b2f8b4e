"""The held-out split: which documents are excluded from training, and which of those may be evaluated."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from jaxtyping import Bool, UInt64

from rpt_jax.corpus.documents import Corpus, hash_text
from rpt_jax.errors import UserError

# A run keeps the version that it started with. Version 1 hashes a document's first field with `seed`, evaluates
# contaminated positions too, and drops tokens that cannot be boxed under every protocol.
SPLIT_VERSION = 2
DocumentMask = Bool[np.ndarray, "document"]


@dataclass(frozen=True)
class Split:
    version: int
    seed: int
    is_heldout: DocumentMask
    is_evaluated: DocumentMask  # Held out, and never trained on by the initial model.
    trained_keys: UInt64[np.ndarray, "key"]  # The `Corpus.keys` of this and earlier runs' training documents.

    @classmethod
    def build(cls, corpus: Corpus, is_heldout: DocumentMask, earlier_keys: np.ndarray, seed: int, version: int) -> Self:
        """`earlier_keys` are the `Corpus.keys` of the documents that the initial model was trained on."""
        if len(corpus) and is_heldout.all():
            raise UserError(
                f"data.heldout_documents leaves none of the {len(corpus)} documents to train on. "
                "Decrease it, increase data.max_documents, or set a smaller data.text_unit for plain text."
            )
        is_evaluated = is_heldout & ~np.isin(corpus.keys, earlier_keys)
        return cls(version, seed, is_heldout, is_evaluated, np.union1d(earlier_keys, corpus.keys[~is_heldout]))

    def hold_out_corpus(self, corpus: Corpus) -> "Split":
        """Returns the split of another `corpus` that is only evaluated, except for documents that were trained on."""
        is_evaluated = ~np.isin(corpus.keys, self.trained_keys)
        return Split(SPLIT_VERSION, self.seed, np.ones(len(corpus), bool), is_evaluated, self.trained_keys)

    def to_provenance(self) -> dict[str, Any]:
        """Returns the metadata that lets a later evaluation of an exported model exclude its training documents."""
        encoded_keys = base64.b64encode(self.trained_keys.astype("<u8").tobytes()).decode()
        return {"split_seed": self.seed, "heldout_documents": int(self.is_heldout.sum()), "document_keys": encoded_keys}

    def to_json(self) -> dict[str, Any]:
        return {
            "version": self.version,
            "document_count": len(self.is_heldout),
            "heldout": np.flatnonzero(self.is_heldout).tolist(),
            "evaluated": np.flatnonzero(self.is_evaluated).tolist(),
            "provenance": self.to_provenance(),
        }

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Self:
        is_heldout, is_evaluated = np.zeros((2, record["document_count"]), bool)
        is_heldout[record["heldout"]] = is_evaluated[record["evaluated"]] = True
        provenance = record["provenance"]
        return cls(record["version"], provenance["split_seed"], is_heldout, is_evaluated, decode_keys(provenance))


def decode_keys(provenance: dict[str, Any]) -> UInt64[np.ndarray, "key"]:
    return np.frombuffer(base64.b64decode(provenance.get("document_keys", "")), "<u8")


def select_heldout(corpus: Corpus, count: int, seed: int, source_bounds: Sequence[int] = ()) -> DocumentMask:
    """Returns a mask of `count` distinct documents and their duplicates. It is independent of the documents' order.

    The sources take turns, and one that has given half of its documents waits until all have.
    """
    # Multiplying by an odd number permutes the 64-bit integers.
    multiplier = np.random.SeedSequence(seed).generate_state(1, np.uint64) | np.uint64(1)
    ranks = corpus.keys * multiplier if seed else corpus.keys
    source_ranks = [np.unique(part) for part in np.split(ranks, list(source_bounds[1:-1]))]
    turns = np.concatenate([np.arange(len(part)) for part in source_ranks])
    is_second_half = 2 * turns >= np.concatenate([np.full(len(part), len(part) - 1) for part in source_ranks])
    candidates = np.concatenate(source_ranks)
    candidates = candidates[np.lexsort((candidates, turns, is_second_half))]
    first_indices = np.sort(np.unique(candidates, return_index=True)[1])
    return np.isin(ranks, candidates[first_indices[:count]])


def select_version_1_heldout(corpus: Corpus, count: int, seed: int) -> DocumentMask:
    ranks = np.fromiter((hash_text(document[0], seed) for document in corpus.read_documents()), np.uint64)
    return np.isin(ranks, np.sort(ranks)[:count])
