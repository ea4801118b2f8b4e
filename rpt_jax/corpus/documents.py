"""A corpus as a stream of documents. One pass computes its fingerprint, its pieces and a hash of each document."""

import array
import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from rpt_jax.config.options import DataConfig
from rpt_jax.corpus.document_sources import Document, Source, open_sources
from rpt_jax.errors import UserError

# Within these limits, a piece has an eighth as many characters as all earlier pieces together, so an interrupted run
# loses little work and a large corpus has few shards. The maximum bounds the memory.
_MIN_PIECE_CHARACTERS = 2**17
_MAX_PIECE_CHARACTERS = 2**21


class Piece(NamedTuple):
    """Consecutive documents that are scored together and stored as one shard of the index."""

    digest: str
    document_count: int
    character_count: int


class Corpus:
    """A stream of documents that can be read repeatedly. Memory contains only `keys`, a 64-bit hash per document."""

    def __init__(
        self, read_documents: Callable[[], Iterable[Document]], get_identity: Callable[[Document], str] = "".join
    ) -> None:
        """Each call of `read_documents` starts a new pass. `get_identity` returns the text that a key hashes."""
        self.read_documents = read_documents
        self.pieces: list[Piece] = []
        keys = array.array("Q")
        corpus_hash = hashlib.sha256()  # Of the JSON array of all documents.
        piece_hash = hashlib.sha256()
        document_count = character_count = previous_character_count = 0
        for document in read_documents():
            serialized = json.dumps(document).encode()
            corpus_hash.update(b", " if keys else b"[")
            corpus_hash.update(serialized)
            piece_hash.update(serialized)
            keys.append(hash_text(get_identity(document)))
            document_count += 1
            character_count += sum(map(len, document))
            if character_count >= min(max(previous_character_count // 8, _MIN_PIECE_CHARACTERS), _MAX_PIECE_CHARACTERS):
                self.pieces.append(Piece(piece_hash.hexdigest(), document_count, character_count))
                previous_character_count += character_count
                piece_hash = hashlib.sha256()
                document_count = character_count = 0
        if document_count:
            self.pieces.append(Piece(piece_hash.hexdigest(), document_count, character_count))
        corpus_hash.update(b"]")
        self.fingerprint = corpus_hash.hexdigest()[:32]
        self.keys = np.array(keys, np.uint64)

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def texts(self) -> list[str]:
        """The text of every document, loaded into memory."""
        return list(map(join_fields, self.read_documents()))

    def read_pieces(self, piece_indices: Sequence[int]) -> Iterator[list[str]]:
        """Yields the texts of each piece in `piece_indices`, in corpus order."""
        stream = iter(self.read_documents())
        selected_indices = set(piece_indices)
        for piece_index, piece in enumerate(self.pieces[: max(piece_indices, default=-1) + 1]):
            documents = list(itertools.islice(stream, piece.document_count))
            if piece_index in selected_indices:
                if hashlib.sha256("".join(map(json.dumps, documents)).encode()).hexdigest() != piece.digest:
                    raise UserError("data.path changed while it was being read. Run again once it is complete.")
                yield list(map(join_fields, documents))

    def select_documents(self, is_selected: Bool[np.ndarray, "document"]) -> "Corpus":
        """Returns an in-memory corpus of the documents for which `is_selected` is true."""
        documents = list(itertools.compress(self.read_documents(), is_selected))
        return Corpus(lambda: documents)


def hash_text(text: str, seed: int = 0) -> int:
    """Returns a 64-bit hash of `text` that ignores whitespace."""
    return int.from_bytes(hashlib.sha256(f"{seed}:{''.join(text.split())}".encode()).digest()[:8])


def join_fields(document: Document) -> str:
    return "\n\n".join(document)


def concatenate_sources(sources: Sequence[Source]) -> Corpus:
    return Corpus(functools.partial(itertools.chain, *sources))


def read_corpus(config: DataConfig) -> Corpus:
    return concatenate_sources(open_sources(config))
