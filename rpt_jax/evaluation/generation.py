"""Asks a model about one text, as an evaluation asks it about a held-out position."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rpt_jax.batch import Grade, Problem, Prompt, Rollout, SamplingParams, Stream
from rpt_jax.config.options import RolloutConfig
from rpt_jax.distributed.sharding import PyTree
from rpt_jax.grading.final_answer import extract_final_answer
from rpt_jax.grading.thinking import get_answer_text
from rpt_jax.model.inference import predict_answers
from rpt_jax.model.transformer import Transformer
from rpt_jax.rollout.engine import RolloutEngine
from rpt_jax.task.length_limits import fit_thought_length
from rpt_jax.task.prompting import QUESTION, Prompting
from rpt_jax.task.questions import build_solving_prompt
from rpt_jax.tokenizer.tokenizer import Tokenizer


class Prediction(NamedTuple):
    thought: str
    prediction: str  # Empty if the model gave none.


class Generator(NamedTuple):
    model: Transformer
    params: PyTree
    tokenizer: Tokenizer
    prompting: Prompting
    build_engine: Callable[[SamplingParams, RolloutConfig], RolloutEngine]

    def generate_prediction(self, text: str, seed: int) -> Prediction:
        """A box is opened for a response that has none. An answer with a position of its own is the argmax."""
        if self.prompting.protocol == QUESTION:
            return self._answer_question(text, seed)
        tokenizer = self.tokenizer
        protocol = self.prompting.build_protocol(tokenizer)
        prompt = protocol.build_prompt(np.array(tokenizer.encode(text), np.int32))
        rollout = self._sample_rollout(prompt, replace(protocol.sampling_params, answer_tokens=0), seed)
        thought_ids = protocol.get_thought_ids(rollout)
        if protocol.has_answer_position:
            input_ids = protocol.build_answer_input(prompt, thought_ids)
            [ids], _ = predict_answers(
                self.model, self.params, self.prompting.answer_tokens, [input_ids], [input_ids[:1]]
            )
            return Prediction(tokenizer.decode(thought_ids), tokenizer.decode(ids))
        prediction = protocol.extract_prediction(rollout) or b""
        return Prediction(tokenizer.decode(thought_ids), prediction.decode(errors="replace"))

    def _answer_question(self, text: str, seed: int) -> Prediction:
        tokenizer, prompting = self.tokenizer, self.prompting
        prompt = build_solving_prompt(tokenizer, [{"role": "user", "content": text}])
        max_prompt_tokens = max(prompting.max_context, len(prompt.ids))
        params = SamplingParams(max_prompt_tokens, prompting.max_tokens, frozenset(tokenizer.stop_ids))
        rollout = self._sample_rollout(prompt, params, seed)
        answer = extract_final_answer(get_answer_text(tokenizer, rollout, prompting.needs_think_end))
        return Prediction(tokenizer.decode(rollout.response_ids[: None if rollout.truncated else -1]), answer or "")

    def _sample_rollout(self, prompt: Prompt, params: SamplingParams, seed: int) -> Rollout:
        max_positions = self.model.architecture.max_positions
        if params.max_prompt_tokens + params.max_response_tokens > max_positions:
            params = replace(params, max_prompt_tokens=len(prompt.ids))
        max_tokens = fit_thought_length(params, max_positions)
        config = RolloutConfig(temperature=self.prompting.temperature, max_tokens=max_tokens, force_answer="always")
        engine = self.build_engine(params, config)
        with engine.load_params(self.params):
            [group] = engine.generate_groups([Problem(prompt)], lambda *_: Grade(), 1, Stream.EVAL, seed)
        return group.rollouts[0]
