"""A tokenizer that exposes each token's exact bytes and never encodes corpus text as a special token."""

import functools
import itertools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath

from rpt_jax import files, hub
from rpt_jax.batch import Tokens
from rpt_jax.errors import UserError
from rpt_jax.tokenizer.chat_template import read_chat_template, render_chat_template
from rpt_jax.tokenizer.chunked_encoding import encode_batch
from rpt_jax.tokenizer.vocabulary import THINK_END, read_vocabulary

# A private-use character, which merges with no other character.
_ANCHOR = "\U000f0000"
# While a chat template is rendered, a special token's text in a message is hex-encoded between two of these.
_ESCAPE = "\U000f0001"
_ESCAPED_TEXT = re.compile(f"{_ESCAPE}((?:[0-9a-fA-F]{{2}})+){_ESCAPE}")
_BATCH_CHARACTERS = 2**19

Message = dict[str, str]  # A `role` and its `content`.


class Tokenizer:
    """The tokenizer in `directory`. Only its data files are read; the `tokenizer_class` that they name is ignored."""

    def __init__(self, directory: epath.Path) -> None:
        def read_optional_json(name: str) -> dict[str, Any]:
            return files.read_json(directory / name) if (directory / name).exists() else {}

        config = read_optional_json("special_tokens_map.json") | read_optional_json("tokenizer_config.json")
        vocabulary = read_vocabulary(directory, read_optional_json("added_tokens.json"), config)
        self._chat_template = read_chat_template(directory, config)
        if isinstance(embedding_count := read_optional_json("config.json").get("vocab_size"), int):
            used_text = f"{self._chat_template} {config.get('bos_token')} {config.get('eos_token')}"
            vocabulary = vocabulary.drop_unused_tokens(embedding_count, used_text)
        special_token_ids = vocabulary.special_token_ids
        self.vocabulary = vocabulary
        alternation = "|".join(map(re.escape, sorted(special_token_ids, key=len, reverse=True))) or "(?!)"
        self._special_token_pattern = re.compile(f"({alternation})")
        self._escape_pattern = re.compile(f"{self._special_token_pattern.pattern}|{_ESCAPE}")
        self.roles = vocabulary.default_roles | {
            role: token["content"] if isinstance(token, dict) else token
            for role, token in config.items()
            if role.endswith("_token") and isinstance(token, str | dict)
        }

        self.vocab_size = len(vocabulary.token_bytes)  # Excludes the padding rows of the embedding.
        self.think_end = special_token_ids.get(THINK_END)
        bos_id = vocabulary.leading_id
        if bos_id is None and config.get("add_bos_token", "bos_token" in vocabulary.default_roles):
            bos_id = special_token_ids.get(self.roles.get("bos_token", ""))
        self.bos: list[int] = [] if bos_id is None else [bos_id]

        stop_ids = [special_token_ids.get(self.roles.get("eos_token", ""))]
        for name in ("generation_config.json", "config.json"):
            eos_ids = read_optional_json(name).get("eos_token_id")
            stop_ids += eos_ids if isinstance(eos_ids, list) else [eos_ids]
        valid_stop_ids = (stop_id for stop_id in stop_ids if stop_id is not None and 0 <= stop_id < self.vocab_size)
        self.stop_ids = tuple(dict.fromkeys(valid_stop_ids))

        self._token_bytes = np.array(vocabulary.token_bytes, object)
        self._display_bytes = self._token_bytes.copy()
        for text, token_id in special_token_ids.items():
            self._display_bytes[token_id] = self._token_bytes[token_id] or text.encode()
        self.byte_lengths = np.array(list(map(len, vocabulary.token_bytes)))
        # Whether each token starts with a UTF-8 continuation byte.
        self.starts_inside_character = np.array([b"\x80" <= data[:1] < b"\xc0" for data in vocabulary.token_bytes])
        self.adds_dummy_prefix = self.join_bytes(self.encode("a")).startswith(b" ")
        # `glob` would interpret the directory's path as a pattern.
        self.fingerprint = hub.compute_content_fingerprint(
            path for path in directory.iterdir() if path.name.startswith("tokenizer.") and not path.is_dir()
        )

    def encode(self, text: str) -> list[int]:
        """Returns the token IDs of `text`, without BOS. A special token's text is encoded as plain text."""
        return self.vocabulary.encode([text])[0]

    def encode_documents(self, texts: list[str]) -> list[Tokens]:
        """Returns the token IDs of `texts`. Encodes in batches, because the library needs 100 bytes per character."""
        batch_indices = np.cumsum(list(map(len, texts))) // _BATCH_CHARACTERS
        starts = np.flatnonzero(np.diff(batch_indices, prepend=-1)).tolist()
        batches = (texts[start:end] for start, end in itertools.pairwise([*starts, len(texts)]))
        return [ids for batch in batches for ids in encode_batch(self.vocabulary.encode, batch)]

    def encode_fragment(self, text: str) -> list[int]:
        """Returns the token IDs of `text` as a continuation of other text, which means without a dummy prefix."""
        if not self.adds_dummy_prefix:
            return self.encode(text)
        return self.encode(_ANCHOR + text)[len(self.encode(_ANCHOR)) :]

    def encode_template(self, text: str, *, is_prompt_start: bool) -> list[int]:
        """Returns the token IDs of trusted `text`, in which a special token's text is encoded as that token.

        `is_prompt_start` is true if `text` is the start of the prompt, where it can get a dummy prefix.
        """
        vocabulary = self.vocabulary
        ids: list[int] = []
        parts = self._special_token_pattern.split(text)
        segments = parts[::2]
        special_tokens = parts[1::2]
        for previous, segment, following in zip(
            [None, *special_tokens], segments, [*special_tokens, None], strict=True
        ):
            if previous in vocabulary.rstrip_tokens:
                segment = segment.lstrip()
            if following in vocabulary.lstrip_tokens:
                segment = segment.rstrip()
            if segment:
                has_prefix = is_prompt_start if previous is None else previous in vocabulary.dummy_prefix_tokens
                segment = _ESCAPED_TEXT.sub(lambda match: bytes.fromhex(match[1]).decode(), segment)
                ids += self.encode(segment) if has_prefix else self.encode_fragment(segment)
            if following is not None:
                ids.append(vocabulary.special_token_ids[following])
        return ids

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        """Returns the token IDs of `messages` and the generation prompt, after one BOS if the tokenizer uses one.

        A special token's text in a message is encoded as plain text. Without a chat template, each message's
        `content` is followed by an empty line.
        """
        _validate_messages(messages)
        escaped = self._escape_special_tokens(messages)
        text = self._render_messages(escaped) or "".join(message["content"] + "\n\n" for message in escaped)
        return self.add_bos(self.encode_template(text, is_prompt_start=True))

    def _escape_special_tokens(self, value: Any) -> Any:
        """Returns `value` with every string in it, at any depth, escaped for `encode_template`."""
        if isinstance(value, str):
            return self._escape_pattern.sub(lambda match: f"{_ESCAPE}{match[0].encode().hex()}{_ESCAPE}", value)
        if isinstance(value, Mapping):
            return {self._escape_special_tokens(key): self._escape_special_tokens(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._escape_special_tokens(item) for item in value]
        return value

    def add_bos(self, ids: list[int]) -> list[int]:
        return ids if ids[:1] == self.bos else self.bos + ids

    def get_first_token(self, data: bytes) -> int | None:
        """Returns the ID of the first token of `data`, encoded as a fragment.

        If `data` starts with an incomplete UTF-8 character, returns the longest token that is a prefix of `data`.
        """
        try:
            text = data.decode()
        except UnicodeDecodeError as error:
            text = data[: error.start].decode()
        if text:
            return next(iter(self.encode_fragment(text)), None)
        prefix_ids = (
            token_id
            for token_id in range(self.vocab_size)
            if self.byte_lengths[token_id] and data.startswith(self.token_bytes(token_id))
        )
        return max(prefix_ids, key=self.byte_lengths.__getitem__, default=None)

    def find_prefix_tokens(self, parts: Sequence[bytes]) -> list[int]:
        """Returns the ID of every token whose bytes are exactly those of one or more leading `parts`."""
        return [token_id for prefix in itertools.accumulate(parts) for token_id in self._ids_by_bytes.get(prefix, ())]

    @functools.cached_property
    def _ids_by_bytes(self) -> dict[bytes, list[int]]:
        """Several tokens can have the same bytes, such as a character and its byte fallback."""
        ids_by_bytes: dict[bytes, list[int]] = {}
        for token_id, token_bytes in enumerate(self.vocabulary.token_bytes):
            ids_by_bytes.setdefault(token_bytes, []).append(token_id)
        return ids_by_bytes

    def validate_ids(self, ids: Any, name: str) -> Tokens:
        """Returns a user's `ids`, which messages call `name`, as int32. JAX would clamp an ID that is out of range."""
        try:
            token_ids = np.asarray(ids)
        except ValueError:  # A ragged batch.
            token_ids = np.asarray(None)
        if token_ids.ndim != 1 or (token_ids.size and token_ids.dtype.kind not in "iu"):
            raise UserError(
                f"{name} must be a flat sequence of integers, such as tokenizer.encode(text), not {ids!r:.60}."
            )
        if (invalid_ids := token_ids[(token_ids < 0) | (token_ids >= self.vocab_size)]).size:
            raise UserError(
                f"{name} contains {invalid_ids[0]}, but the tokenizer has only ids 0 to {self.vocab_size - 1}."
            )
        return token_ids.astype(np.int32)

    def token_bytes(self, token: int) -> bytes:
        """Returns the bytes of the token ID `token`, which are empty for a special token."""
        return self.vocabulary.token_bytes[token]

    def join_bytes(self, ids: Sequence[int] | Tokens) -> bytes:
        return b"".join(self._token_bytes.take(np.asarray(ids, np.int32)).tolist())

    def decode(self, ids: Iterable[int]) -> str:
        """Returns the text of `ids` for display, including special tokens. Grading uses `join_bytes` instead."""
        indices = ids if isinstance(ids, np.ndarray) else np.fromiter(ids, int)
        return b"".join(self._display_bytes.take(indices).tolist()).decode(errors="replace")

    def is_think_end(self, ids: Tokens) -> np.ndarray:
        return ids == (-1 if self.think_end is None else self.think_end)

    def render_chat(self, message: str) -> str | None:
        """Returns the text of a user's `message` and the generation prompt, or None without a chat template."""
        return self._render_messages([{"role": "user", "content": message}])

    def _render_messages(self, messages: Sequence[Message]) -> str | None:
        if self._chat_template is None:
            return None
        return render_chat_template(self._chat_template, messages, self.roles)


def _validate_messages(messages: Any) -> None:
    if not isinstance(messages, list | tuple) or not messages:
        raise UserError(f"messages must be a non-empty list of dictionaries, but is {messages!r:.80}.")
    for index, message in enumerate(messages):
        if not (isinstance(message, Mapping) and all(isinstance(message.get(key), str) for key in ("role", "content"))):
            raise UserError(f"messages[{index}] must have the strings 'role' and 'content', but is {message!r:.80}.")


def load_tokenizer(name: str | os.PathLike[str]) -> Tokenizer:
    """Returns the tokenizer of `name`, which is a hub ID or a model directory."""
    return Tokenizer(hub.resolve_model_directory(os.fspath(name)))
