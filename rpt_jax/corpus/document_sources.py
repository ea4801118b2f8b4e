"""The entries of `data.path`, each as a stream of documents."""

import collections
import functools
import hashlib
import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from rpt_jax.config.options import DataConfig
from rpt_jax.corpus.records import ReadOptions, Record
from rpt_jax.corpus.sources import SourceReader, split_source_names
from rpt_jax.errors import UserError

_DEFAULT_FIELD_SETS = (("text",), ("problem", "solution"), ("question", "answer"))

Document = list[str]  # The non-empty text fields of a record.


class _Sample(NamedTuple):
    indices: list[int]  # Sorted.
    document_count: int  # Before sampling.


class Source:
    """One entry of the option `<section>.path`. All passes yield the same documents. A complete one sets `counts`."""

    def __init__(self, name: str, fields: str, max_count: int, config: DataConfig, section: str = "data") -> None:
        """`fields` is a comma-separated list of field names. `max_count` limits the documents; 0 means no limit."""
        field_names = tuple(field.strip() for field in fields.split(",") if field.strip())
        field_sets = (field_names,) if field_names else _DEFAULT_FIELD_SETS
        self.name = name
        self._max_count = max_count
        self._config = config
        self._section = section
        self._options = ReadOptions(
            f"{section}.path", field_sets, skip_other_columns=True, text_unit=config.text_unit, split=config.split
        )
        self._reader = SourceReader(name, self._options)
        self._used_field_sets: dict[tuple[str, ...], None] = {}  # An ordered set.
        self.counts = collections.Counter[str]()  # Of the "documents" yielded and the "empty" records skipped.
        self._has_more_documents: bool | None = None  # Known after the first complete pass.

    def __iter__(self) -> Iterator[Document]:
        counts = collections.Counter[str]()
        all_documents = self._read_documents(counts)
        if self._is_sampled:
            documents = _take_indices(all_documents, self._sample.indices)
        else:
            documents = itertools.islice(all_documents, self._max_count or None)
        for document in documents:
            counts["documents"] += 1
            yield document
        if not counts["documents"]:
            raise UserError(f"{self._section}.path: {self.name} contains no text.")
        self.counts = counts.copy()
        if not self._is_sampled and self._has_more_documents is None:
            self._has_more_documents = self._has_next_document(all_documents)

    def format_summary(self) -> str:
        """Returns log lines with the fields and document count, and the documents and files that were skipped."""
        fields = " or ".join(map(",".join, self._used_field_sets))
        lines = [f"Source: {self.name} ({fields}), {self.counts['documents']:,} documents"]
        limit_option = f"data.max_documents={self._config.max_documents}"
        if self._is_sampled and (unread_count := self._sample.document_count - self.counts["documents"]):
            lines.append(
                f"Left unread: {unread_count:,} more documents, because {limit_option} keeps a uniform sample. "
                "Set it to 0 to read all."
            )
        elif not self._is_sampled and self._has_more_documents:
            lines.append(
                f"Left unread: more documents follow, because {limit_option} keeps only the first. Set it to 0 to read "
                "all, or set data.document_sampling=uniform."
            )
        return "\n".join(lines + self._reader.format_omissions())

    @property
    def _is_sampled(self) -> bool:
        return bool(self._max_count) and self._config.document_sampling == "uniform"

    @functools.cached_property
    def _sample(self) -> _Sample:
        document_count = sum(1 for _ in self._read_documents(collections.Counter()))
        return _Sample(_sample_indices(document_count, self._max_count, self._config.split_seed), document_count)

    def _has_next_document(self, remaining_documents: Iterator[Document]) -> bool:
        """Returns whether `remaining_documents` is non-empty. An invalid record there is unused and does not raise."""
        used_field_sets = self._used_field_sets.copy()
        try:
            return next(remaining_documents, None) is not None
        except UserError:
            return True
        finally:
            self._used_field_sets = used_field_sets

    def _read_documents(self, counts: collections.Counter[str]) -> Iterator[Document]:
        """Yields all documents of the source, and counts its empty records in `counts`."""
        path = None
        for record in self._reader:
            if record.path != path:
                path = record.path
                fields = self._select_fields(record)
                self._used_field_sets[fields] = None
            try:
                texts = [record.get_text(field) for field in fields]
            except UserError as error:
                raise UserError(f"{self._section}.fields: {error}") from None
            if all(not text or text.isspace() for text in texts):
                counts["empty"] += 1
            else:
                yield [text for text in texts if text]

    def _select_fields(self, record: Record) -> tuple[str, ...]:
        if len(self._options.field_sets) == 1:
            return self._options.field_sets[0]
        if fields := self._options.find_field_set(record):
            return fields
        has_other_files = self._reader.files and len(self._reader.files.paths) > 1
        alternative = f", or narrow {self._section}.path to the files that contain text" if has_other_files else ""
        raise UserError(
            f"Set {self._section}.fields to the names of the text fields{alternative}. "
            f"{record.location} has {record.display_names}."
        )


def open_sources(config: DataConfig, section: str = "data") -> list[Source]:
    """`section` is that of the options from which `config` was made, for error messages."""
    names = split_source_names(config.path, f"{section}.path")
    field_lists = (config.fields if isinstance(config.fields, str) else ",".join(config.fields)).split(";")
    max_counts = allocate_max_documents(config, len(names))
    if len(field_lists) > 1:
        _check_part_count(f"{section}.fields", len(field_lists), len(names))
    return [
        Source(name, fields, max_count, config, section)
        for name, fields, max_count in zip(names, itertools.cycle(field_lists), max_counts)
    ]


def get_source_bounds(sources: Sequence[Source]) -> list[int]:
    """Returns the index of each source's first document, and then the total. The sources must have been read."""
    return [0, *itertools.accumulate(source.counts["documents"] for source in sources)]


def allocate_max_documents(config: DataConfig, source_count: int) -> list[int]:
    """Divides `data.max_documents` among the sources by `data.weights`, or equally, rounding up. 0 means no limit."""
    weights = config.weights or (1.0,) * source_count
    _check_part_count("data.weights", len(weights), source_count)
    return [math.ceil(config.max_documents * weight / sum(weights)) for weight in weights]


def sample_items[T](read_items: Callable[[], Iterable[T]], max_count: int, config: DataConfig) -> Iterator[T]:
    """Yields at most `max_count` items, in source order, as `data.document_sampling` selects them. 0 yields all.

    `uniform` calls `read_items` twice, first to count the items, and keeps only their indices in memory.
    """
    if not max_count or config.document_sampling == "first":
        return itertools.islice(read_items(), max_count or None)
    item_count = sum(1 for _ in read_items())
    return _take_indices(read_items(), _sample_indices(item_count, max_count, config.split_seed))


def _sample_indices(item_count: int, max_count: int, seed: int) -> list[int]:
    """Returns the `max_count` indices with the lowest hashes, sorted. A PRNG could change between library versions."""

    def hash_index(index: int) -> bytes:
        return hashlib.blake2b(b"%d:%d" % (seed, index), digest_size=8).digest()

    return sorted(heapq.nsmallest(max_count, range(item_count), key=hash_index))


def _take_indices[T](items: Iterable[T], sorted_indices: Iterable[int]) -> Iterator[T]:
    iterator = iter(items)
    next_index = 0
    for index in sorted_indices:
        yield from itertools.islice(iterator, index - next_index, index - next_index + 1)
        next_index = index + 1


def _check_part_count(key: str, part_count: int, source_count: int) -> None:
    if part_count != source_count:
        path_key = key.partition(".")[0] + ".path"
        raise UserError(
            f"{key} has {part_count} parts, but {path_key} names {source_count} sources. Specify one per source."
        )
