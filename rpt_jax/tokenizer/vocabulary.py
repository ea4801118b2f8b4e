"""Reads `tokenizer.json` or `tokenizer.model` into a `Vocabulary`: each token's bytes, and a plain-text encoder."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import sentencepiece
import tokenizers
from etils import epath
from sentencepiece import sentencepiece_model_pb2

from rpt_jax import files
from rpt_jax.errors import UserError

THINK_START = "<think>"
THINK_END = "</think>"
SPACE_MARKER = "\u2581"
# Byte-level BPE maps printable Latin-1 bytes to the same code point, and the others, in order, from U+0100.
_PRINTABLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
_CHARACTER_TO_BYTE = {chr(byte): byte for byte in _PRINTABLE_BYTES} | {
    chr(256 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE_BYTES)))
}


@dataclass(frozen=True)
class Vocabulary:
    token_bytes: list[bytes]  # Empty for a special token.
    special_token_ids: dict[str, int]  # By token text.
    encode: Callable[[list[str]], list[list[int]]]  # Encodes a special token's text as plain text.
    leading_id: int | None  # The special token that the file's post-processor prepends to a text.
    default_roles: dict[str, str]  # The defaults of `bos_token` and `eos_token` in `tokenizer_config.json`.
    dummy_prefix_tokens: frozenset[str]  # The special tokens after which text gets a dummy prefix (a leading space).
    lstrip_tokens: frozenset[str]  # The special tokens that consume the whitespace before them.
    rstrip_tokens: frozenset[str]  # The special tokens that consume the whitespace after them.

    def drop_unused_tokens(self, embedding_count: int, used_text: str) -> "Vocabulary":
        """Drops the tokens that have no embedding, if all are special and none occurs in `used_text`.

        Gemma 3 1B has the tokenizer of the larger models, whose last token stands for an image.
        """
        kept_ids = {text: index for text, index in self.special_token_ids.items() if index < embedding_count}
        if any(self.token_bytes[embedding_count:]) or any(
            text in used_text for text in self.special_token_ids.keys() - kept_ids.keys()
        ):
            return self
        return replace(self, token_bytes=self.token_bytes[:embedding_count], special_token_ids=kept_ids)


def read_vocabulary(directory: epath.Path, added_tokens: dict[str, int], config: Mapping[str, Any]) -> Vocabulary:
    """Reads the tokenizer in `directory`.

    `added_tokens` and `config` are the contents of `added_tokens.json` and `tokenizer_config.json`. They apply only to
    a bare SentencePiece model, because `tokenizer.json` is self-contained.
    """
    if (directory / "tokenizer.json").exists():
        return _read_json_vocabulary(directory / "tokenizer.json")
    if (directory / "tokenizer.model").exists():
        return _read_sentencepiece_vocabulary(directory / "tokenizer.model", added_tokens, config)
    raise UserError(f"{directory} has neither tokenizer.json nor tokenizer.model.")


def _read_json_vocabulary(path: epath.Path) -> Vocabulary:
    tokenizer_json = files.read_json(path)
    try:
        full_tokenizer = tokenizers.Tokenizer.from_str(
            json.dumps(tokenizer_json | {"truncation": None, "padding": None})
        )
    except Exception as error:  # `tokenizers` raises plain `Exception`.
        raise UserError(f"{path} is not a valid tokenizer: {error}") from None
    pieces = full_tokenizer.get_vocab(with_added_tokens=False)
    added_tokens = full_tokenizer.get_added_tokens_decoder()
    special_token_ids = {
        token.content: index
        for index, token in added_tokens.items()
        if token.special or token.content not in pieces or token.content in (THINK_START, THINK_END)
    }
    model = tokenizer_json["model"]
    unknown_token = model["vocab"][model["unk_id"]][0] if model.get("unk_id") is not None else model.get("unk_token")
    if unknown_token in pieces:
        special_token_ids[unknown_token] = pieces[unknown_token]

    pipeline_json = json.dumps([tokenizer_json.get(step) for step in ("normalizer", "pre_tokenizer", "decoder")])
    if '"ByteLevel"' in pipeline_json:
        decode_piece = _decode_byte_level_piece
    elif json.dumps(SPACE_MARKER)[1:-1] in pipeline_json:
        decode_piece = _decode_byte_fallback_piece if model.get("byte_fallback") else _decode_metaspace_piece
    else:
        raise UserError(f"{path} is neither byte-level BPE nor SentencePiece, so its tokens have no exact bytes.")
    token_bytes = [b""] * (max([*pieces.values(), *special_token_ids.values()]) + 1)
    for piece, index in pieces.items():
        token_bytes[index] = b"" if piece in special_token_ids else decode_piece(piece)

    overrides: dict[str, Any] = {"added_tokens": [], "post_processor": None, "truncation": None, "padding": None}
    overrides["model"] = _disable_special_tokens(model, special_token_ids)
    plain_tokenizer = tokenizers.Tokenizer.from_str(json.dumps(tokenizer_json | overrides))
    # The dummy prefix depends on the normalizer, the pre-tokenizer and each token's flags, so the library is probed.
    initial_ids = plain_tokenizer.encode("a").ids
    if [token_bytes[index] for index in initial_ids] == [b"a"]:  # A dummy prefix after each would alter the text.
        # Gemma has added tokens that are ordinary text, such as "\n\n" and "<table>". No merge may produce them.
        plain_tokenizer.add_tokens(
            [
                token
                for index, token in added_tokens.items()
                if token_bytes[index] == token.content.encode() and not token.lstrip and not token.rstrip
            ]
        )
    dummy_prefix_tokens = frozenset(
        text
        for text, index in special_token_ids.items()
        if full_tokenizer.encode(text + "a", add_special_tokens=False).ids == [index, *initial_ids]
    )
    return Vocabulary(
        token_bytes,
        special_token_ids,
        lambda texts: [encoding.ids for encoding in plain_tokenizer.encode_batch_fast(texts)],
        leading_id=get_leading_id(full_tokenizer),
        default_roles={},
        dummy_prefix_tokens=dummy_prefix_tokens,
        lstrip_tokens=frozenset(token.content for token in added_tokens.values() if token.lstrip),
        rstrip_tokens=frozenset(token.content for token in added_tokens.values() if token.rstrip),
    )


def get_leading_id(tokenizer: tokenizers.Tokenizer) -> int | None:
    """Returns the ID of the special token that the post-processor puts before a text, if any."""
    probe = tokenizer.encode("a")
    return probe.ids[0] if probe.special_tokens_mask[:1] == [1] else None


def _disable_special_tokens(model: dict[str, Any], special_token_ids: dict[str, int]) -> dict[str, Any]:
    """Returns the `model` section of `tokenizer.json`, changed so that it never produces a special token."""
    if "merges" in model:
        pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
        model = model | {"merges": [pair for pair in pairs if "".join(pair) not in special_token_ids]}
        if not model.get("ignore_merges"):
            return model
        # With `ignore_merges`, a whole word is looked up directly, so the vocabulary entries are renamed as below.
        renamed = {piece: f" {piece}" for piece in special_token_ids if len(piece) > 1}
        return model | {
            "vocab": {renamed.get(piece, piece): index for piece, index in model["vocab"].items()},
            "merges": [pair for pair in model["merges"] if renamed.keys().isdisjoint(pair)],
            "unk_token": renamed.get(model.get("unk_token", ""), model.get("unk_token")),
        }
    # A Unigram piece with a raw space never matches, since spaces are rewritten before the model runs.
    vocab = [[f" {piece}" if piece in special_token_ids else piece, score] for piece, score in model["vocab"]]
    return model | {"vocab": vocab}


def read_sentencepiece_proto(path: epath.Path) -> Any:
    proto: Any = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
    proto.ParseFromString(path.read_bytes())
    return proto


def _read_sentencepiece_vocabulary(
    path: epath.Path, added_tokens: dict[str, int], config: Mapping[str, Any]
) -> Vocabulary:
    token_configs = config.get("added_tokens_decoder", {})
    added_ids = added_tokens | {token["content"]: int(index) for index, token in token_configs.items()}
    try:
        proto = read_sentencepiece_proto(path)
        inline_tokens = {piece.piece for piece in proto.pieces if piece.type == piece.USER_DEFINED} - added_ids.keys()
        for piece in proto.pieces:
            is_special = piece.piece in added_ids or piece.piece in (THINK_START, THINK_END)
            if piece.type == piece.USER_DEFINED and is_special:
                piece.type = piece.CONTROL
        plain_tokenizer = sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString())
    except Exception as error:  # protobuf and sentencepiece have no common exception type.
        raise UserError(f"{path} is not a valid SentencePiece model, and may be truncated: {error}") from None
    special_token_ids = {
        piece.piece: index for index, piece in enumerate(proto.pieces) if piece.type in (piece.CONTROL, piece.UNKNOWN)
    }
    special_token_ids |= {text: index for text, index in added_ids.items() if index >= len(proto.pieces)}
    token_bytes = [
        b"" if piece.piece in special_token_ids else _decode_byte_fallback_piece(piece.piece) for piece in proto.pieces
    ]
    token_bytes += [b""] * (max(special_token_ids.values()) + 1 - len(token_bytes))
    role_ids = {"bos_token": plain_tokenizer.bos_id(), "eos_token": plain_tokenizer.eos_id()}
    default_roles = {role: plain_tokenizer.id_to_piece(index) for role, index in role_ids.items() if index >= 0}
    # SentencePiece encodes the text between special tokens separately, each segment with a dummy prefix, unless
    # `legacy` is false. It matches `inline_tokens` within a segment.
    dummy_prefix_tokens = frozenset(() if config.get("legacy") is False else special_token_ids.keys() - inline_tokens)
    return Vocabulary(
        token_bytes,
        special_token_ids,
        plain_tokenizer.encode,
        leading_id=None,
        default_roles=default_roles,
        dummy_prefix_tokens=dummy_prefix_tokens,
        lstrip_tokens=frozenset(token["content"] for token in token_configs.values() if token.get("lstrip")),
        rstrip_tokens=frozenset(token["content"] for token in token_configs.values() if token.get("rstrip")),
    )


def _decode_byte_level_piece(piece: str) -> bytes:
    if _CHARACTER_TO_BYTE.keys() >= set(piece):
        return bytes(map(_CHARACTER_TO_BYTE.__getitem__, piece))
    return piece.encode()


def _decode_metaspace_piece(piece: str) -> bytes:
    return piece.replace(SPACE_MARKER, " ").encode()


def _decode_byte_fallback_piece(piece: str) -> bytes:
    is_byte_piece = re.fullmatch(r"<0x[0-9A-F]{2}>", piece)
    return bytes.fromhex(piece[3:5]) if is_byte_piece else _decode_metaspace_piece(piece)
