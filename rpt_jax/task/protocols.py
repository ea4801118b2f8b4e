"""The ways to ask for the next token. Each samples a thought after a prompt that holds the context.

boxed            prompt, thought, \\boxed{answer}
continue         prompt, thought, the end of the context again, answer
thought_prefix   prompt, thought; then in a second sequence: thought, blank line, context, answer
"""

import abc
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from rpt_jax.batch import ForcedBox, Prompt, Rollout, SamplingParams, Tokens, TokenSequence, count_leading
from rpt_jax.config.options import TaskConfig
from rpt_jax.errors import UserError
from rpt_jax.grading import verifier
from rpt_jax.grading.thinking import ThoughtState, get_prompt_state, get_response_state
from rpt_jax.task.templates import CONTEXT, find_template
from rpt_jax.tokenizer.tokenizer import Tokenizer
from rpt_jax.tokenizer.vocabulary import THINK_END, THINK_START

PLAIN_TEXT_SUFFIX = "\n\nThinking about what comes next:"
ANSWER_PREFIX_START = "\n\n..."
THOUGHT_SEPARATOR = "\n\n"
ECHO, ECHO_TOKENS = "The text ends with:", 6
# No UTF-8 text holds this byte, so it can stand for a special token during extraction.
_SPECIAL_BYTE = b"\xff"


class PredictionProtocol(abc.ABC):
    """Builds prompts by splicing token IDs, so that the context is never decoded and encoded again."""

    sampling_params: SamplingParams
    has_answer_position = False  # Whether `build_answer_input` is implemented.

    def __init__(self, tokenizer: Tokenizer, config: TaskConfig, template: str) -> None:
        self.tokenizer = tokenizer
        self.config = config
        self.template = template
        text = tokenizer.render_chat(self.template) or self.template + PLAIN_TEXT_SUFFIX
        prefix, placeholder, suffix = text.partition(CONTEXT)
        if not placeholder:
            raise UserError("The chat template of model.name drops the user's message, so it cannot carry a context.")
        self.prefix_ids = tokenizer.add_bos(tokenizer.encode_template(prefix, is_prompt_start=True))
        self.suffix_ids = tokenizer.encode_template(suffix, is_prompt_start=False)
        self._max_prompt_tokens = len(self.prefix_ids) + config.max_context + len(self.suffix_ids)
        self._prompt_state = get_prompt_state(tokenizer, self.suffix_ids)
        opens_thought = tokenizer.think_end is not None and self._prompt_state is ThoughtState.ABSENT
        opening = THINK_START + "\n" if opens_thought else ""
        self._thought_opening_ids = tokenizer.encode_template(opening, is_prompt_start=False)
        all_ids = np.arange(tokenizer.vocab_size)
        self._is_thought_end = np.isin(all_ids, tokenizer.stop_ids) | tokenizer.is_think_end(all_ids)
        self._echo_ids = tokenizer.encode_template(opening + ECHO, is_prompt_start=False)

    def build_prompt(self, context: Tokens) -> Prompt:
        context = self.truncate_context(context, self.config.max_context)
        return Prompt(np.concatenate([self.prefix_ids, context, self.suffix_ids]).astype(np.int32))

    @abc.abstractmethod
    def extract_prediction(self, rollout: Rollout) -> bytes | None: ...

    @abc.abstractmethod
    def get_first_token(self, rollout: Rollout, prediction: bytes) -> int | None: ...

    @abc.abstractmethod
    def build_rollout(self, context: Tokens, thought_ids: list[int], answer_ids: list[int]) -> Rollout:
        """Returns the rollout in which the model samples `thought_ids`, ends the thought and predicts `answer_ids`."""

    def build_answer_input(self, prompt: Prompt, thought_ids: Tokens) -> Tokens:
        """Returns the sequence after which the answer is read, if the model's thought is `thought_ids`."""
        raise NotImplementedError

    def build_format_example(self, context: Tokens, answer_id: int) -> Rollout:
        """Returns a well-formed, correct rollout for the warm-up. Its thought repeats the end of the context."""
        thought_ids = self._echo_ids + self.truncate_context(context, ECHO_TOKENS).tolist()
        return self.build_rollout(context, thought_ids, [answer_id])

    def truncate_context(self, context: Tokens, max_tokens: int) -> Tokens:
        """Returns the last `max_tokens` of `context`, less any that would start it inside a character."""
        context = context[-max_tokens:]
        return context[np.argmin(self.tokenizer.starts_inside_character[context]) :]

    def get_context_span(self, prompt: Prompt) -> tuple[int, int]:
        return len(self.prefix_ids), len(prompt.ids) - len(self.suffix_ids)

    def get_thought_ids(self, rollout: Rollout) -> Tokens:
        """Returns what the model sampled before it answered, less the token that ended it."""
        return self._extract_thought(rollout.sequences[0])

    def _extract_thought(self, sequence: TokenSequence) -> Tokens:
        ids = sequence.response_ids
        return ids[: count_leading(sequence.response_mask & ~self._is_thought_end.take(ids))]

    def encode_thought(self, text: str) -> list[int]:
        """Returns the IDs of `text`, after `<think>` if the model has that token and the prompt lacks it."""
        return self._thought_opening_ids + self.tokenizer.encode_fragment(text)


class BoxedProtocol(PredictionProtocol):
    """The paper's: the prediction is the content of the response's last `\\boxed{}`."""

    def __init__(self, tokenizer: Tokenizer, config: TaskConfig, max_tokens: int, template: str) -> None:
        super().__init__(tokenizer, config, template)
        self._starts_open = config.needs_think_end == "on" or self._prompt_state is ThoughtState.OPEN
        self._box_start_ids = tokenizer.encode_fragment(verifier.BOX_START.decode())
        self._think_end_and_box_start_ids = tokenizer.encode_template(
            THINK_END + verifier.BOX_START.decode(), is_prompt_start=False
        )
        self._marked_bytes = np.array(
            [tokenizer.token_bytes(token) or _SPECIAL_BYTE for token in range(tokenizer.vocab_size)], object
        )
        self._box_end_ids = tokenizer.encode_fragment("}")
        max_box_tokens = len(self._think_end_and_box_start_ids) + config.answer_tokens + len(self._box_end_ids)
        box = ForcedBox(self._get_forced_opening, config.answer_tokens, self._box_end_ids, max_box_tokens)
        self.sampling_params = SamplingParams(
            self._max_prompt_tokens, max_tokens, frozenset(tokenizer.stop_ids), box=box
        )

    def extract_prediction(self, rollout: Rollout) -> bytes | None:
        return self._extract_box(rollout.response_ids)

    def get_first_token(self, rollout: Rollout, prediction: bytes) -> int | None:
        """Encodes `prediction` again, because many sampled tokens merge with the box's braces."""
        return self.tokenizer.get_first_token(prediction)

    def build_rollout(self, context: Tokens, thought_ids: list[int], answer_ids: list[int]) -> Rollout:
        has_thought = self._get_state(np.array(thought_ids, np.int32)) is not ThoughtState.ABSENT
        opening_ids = self._think_end_and_box_start_ids if has_thought else self._box_start_ids
        ids = [*thought_ids, *opening_ids, *answer_ids, *self._box_end_ids, *self.tokenizer.stop_ids[:1]]
        return Rollout((TokenSequence.build(self.build_prompt(context).ids, ids),))

    def get_thought_ids(self, rollout: Rollout) -> Tokens:
        """Where no `</think>` ends the thought, the last box does."""
        ids = super().get_thought_ids(rollout)
        if self.tokenizer.is_think_end(rollout.response_ids).any():
            return ids
        before_box, box_start, _ = self.tokenizer.join_bytes(ids).rpartition(verifier.BOX_START)
        if not box_start:
            return ids
        return ids[: np.searchsorted(np.cumsum(self.tokenizer.byte_lengths[ids]), len(before_box), side="right")]

    def _extract_box(self, response_ids: Tokens) -> bytes | None:
        state = ThoughtState.ABSENT if self.config.needs_think_end == "off" else self._get_state(response_ids)
        if state is ThoughtState.OPEN:
            return None
        is_closed = state is ThoughtState.CLOSED
        start = np.flatnonzero(self.tokenizer.is_think_end(response_ids)).max(initial=-1) + 1 if is_closed else 0
        response = verifier.THINK_END * bool(start) + b"".join(self._marked_bytes[response_ids[start:]].tolist())
        prediction = verifier.extract_prediction(response, needs_think_end=is_closed)
        return None if prediction is None or _SPECIAL_BYTE in prediction else prediction

    def _get_state(self, response_ids: Tokens) -> ThoughtState:
        return get_response_state(self.tokenizer, response_ids, self._starts_open)

    def _get_forced_opening(self, response_ids: Tokens) -> list[int]:
        """Returns the IDs that close an open thought and open a box, or none if the response has a prediction."""
        if self._extract_box(response_ids) is not None:
            return []
        is_open = self._get_state(response_ids) is ThoughtState.OPEN
        return self._think_end_and_box_start_ids if is_open else self._box_start_ids


class _ContinuationProtocol(PredictionProtocol):
    """The answer is the `task.answer_tokens` tokens that follow the end of the context."""

    has_answer_position = True

    def _build_sampling_params(self, max_tokens: int, max_answer_prefix_tokens: int) -> SamplingParams:
        return SamplingParams(
            max_prompt_tokens=self._max_prompt_tokens,
            max_thought_tokens=max_tokens,
            stop_ids=frozenset(self.tokenizer.stop_ids),
            think_end=self.tokenizer.think_end,
            max_answer_prefix_tokens=max_answer_prefix_tokens,
            answer_tokens=self.config.answer_tokens,
        )

    def extract_prediction(self, rollout: Rollout) -> bytes | None:
        answer = list(map(self.tokenizer.token_bytes, rollout.response_ids[-self.config.answer_tokens :]))
        return b"".join(answer) if all(answer) else None

    def get_first_token(self, rollout: Rollout, prediction: bytes) -> int | None:
        return int(rollout.response_ids[-self.config.answer_tokens])

    @property
    def _thought_end_ids(self) -> tuple[int, ...]:
        """The token with which a demonstration ends its thought, if the tokenizer has one."""
        return self.tokenizer.stop_ids[:1] if self.tokenizer.think_end is None else (self.tokenizer.think_end,)


class ContinueProtocol(_ContinuationProtocol):
    """After the thought, an answer prefix repeats the end of the context, and the model continues it."""

    def __init__(self, tokenizer: Tokenizer, config: TaskConfig, max_tokens: int, template: str) -> None:
        super().__init__(tokenizer, config, template)
        self.answer_prefix_start = tokenizer.encode_fragment(ANSWER_PREFIX_START)
        self.sampling_params = self._build_sampling_params(
            max_tokens, len(self.answer_prefix_start) + config.cue_tokens
        )

    def build_prompt(self, context: Tokens) -> Prompt:
        repeated_ids = self.truncate_context(context, min(self.config.cue_tokens, self.config.max_context))
        return Prompt(super().build_prompt(context).ids, (*self.answer_prefix_start, *repeated_ids.tolist()))

    def build_answer_input(self, prompt: Prompt, thought_ids: Tokens) -> Tokens:
        end_ids = [] if self.tokenizer.think_end is None else [self.tokenizer.think_end]
        return np.concatenate([prompt.ids, thought_ids, [*end_ids, *prompt.answer_prefix]], dtype=np.int32)

    def build_rollout(self, context: Tokens, thought_ids: list[int], answer_ids: list[int]) -> Rollout:
        prompt, end_ids = self.build_prompt(context), self._thought_end_ids
        dropped_stop_index = len(thought_ids) if end_ids and self.tokenizer.think_end is None else None
        ids = [*thought_ids, *end_ids, *prompt.answer_prefix, *answer_ids]
        mask = [1] * (len(thought_ids) + len(end_ids)) + [0] * len(prompt.answer_prefix) + [1] * len(answer_ids)
        return Rollout((TokenSequence.build(prompt.ids, ids, mask, dropped_stop_index=dropped_stop_index),))


class ThoughtPrefixProtocol(_ContinuationProtocol):
    """The thought is put before the context as plain text, so the model continues the corpus as in pre-training."""

    def __init__(self, tokenizer: Tokenizer, config: TaskConfig, max_tokens: int, template: str) -> None:
        super().__init__(tokenizer, config, template)
        self.separator_ids = tokenizer.encode_fragment(THOUGHT_SEPARATOR)
        # With the separator counted as an answer prefix, the length limits cover the second sequence too.
        params = self._build_sampling_params(max_tokens, len(self.separator_ids))
        self.sampling_params = replace(params, build_answer_prompt=self._build_answer_prompt)

    def build_answer_input(self, prompt: Prompt, thought_ids: Tokens) -> Tokens:
        """Special tokens are left out. A thought that is then empty has no separator, which is direct prediction."""
        text_ids = thought_ids[self.tokenizer.byte_lengths[thought_ids] > 0].tolist()
        prefix_ids = self.tokenizer.bos + text_ids + (self.separator_ids if text_ids else [])
        return np.concatenate([np.array(prefix_ids, np.int32), prompt.ids[slice(*self.get_context_span(prompt))]])

    def build_rollout(self, context: Tokens, thought_ids: list[int], answer_ids: list[int]) -> Rollout:
        thought = TokenSequence.build(self.build_prompt(context).ids, [*thought_ids, *self._thought_end_ids])
        return Rollout((thought, TokenSequence.build(self._build_answer_prompt(thought), answer_ids)))

    def _build_answer_prompt(self, thought: TokenSequence) -> Tokens:
        return self.build_answer_input(Prompt(thought.prompt_ids), self._extract_thought(thought))


def make_protocol(tokenizer: Tokenizer, config: TaskConfig, max_tokens: int, template: str = "") -> PredictionProtocol:
    """`template` is a text that replaces the one that `config` names."""
    classes: dict[str, Callable[..., PredictionProtocol]] = {
        "boxed": BoxedProtocol,
        "continue": ContinueProtocol,
        "thought_prefix": ThoughtPrefixProtocol,
    }
    return classes[config.protocol](tokenizer, config, max_tokens, template or find_template(config))
