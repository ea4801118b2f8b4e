"""How to ask a model for a prediction. A run and its exports store this, so that it is asked as it was trained."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from rpt_jax.config.options import Config, TaskConfig
from rpt_jax.config.validation import parse_value
from rpt_jax.errors import UserError, suggest_name
from rpt_jax.task.protocols import PredictionProtocol, make_protocol
from rpt_jax.task.templates import CONTEXT, find_template
from rpt_jax.tokenizer.tokenizer import Tokenizer

QUESTION = "question"  # RLVR's protocol: the text is a question, and the prediction is the final answer.
# The option whose limits apply to each field.
_OPTION_KEYS = {
    "protocol": "task.protocol",
    "template": "task.template",
    "max_context": "task.max_context",
    "cue_tokens": "task.cue_tokens",
    "answer_tokens": "task.answer_tokens",
    "needs_think_end": "task.needs_think_end",
    "max_tokens": "rollout.max_tokens",
    "temperature": "eval.temperature",
}


@dataclass(frozen=True)
class Prompting:
    """The defaults are for a model that records none."""

    protocol: str = "thought_prefix"
    template: str = ""  # The text itself, since a file may be gone. Empty is the protocol's own wording.
    max_context: int = TaskConfig().max_context
    cue_tokens: int = TaskConfig().cue_tokens
    answer_tokens: int = 1
    needs_think_end: str = "auto"
    max_tokens: int = 64
    temperature: float = 0.8

    @classmethod
    def from_config(cls, config: Config) -> Self:
        task, rollout = config.task, config.evaluation_rollout
        if config.train.method == "ntp":  # An empty thought is direct prediction.
            return cls(max_context=task.max_context, answer_tokens=task.answer_tokens, max_tokens=0)
        is_rlvr = config.train.method == "rlvr"
        return cls(
            QUESTION if is_rlvr else task.protocol,
            "" if is_rlvr else find_template(task),
            task.max_context,
            task.cue_tokens,
            task.answer_tokens,
            task.needs_think_end,
            rollout.max_tokens,
            rollout.temperature,
        )

    def override(self, values: Mapping[str, Any]) -> Self:
        """Returns a copy with the validated `values`. Another protocol gets its own template unless one is given."""
        changes: dict[str, Any] = {"template": ""} if values.get("protocol", self.protocol) != self.protocol else {}
        for name, value in values.items():
            if name not in _OPTION_KEYS:
                raise UserError(f"There is no prompting option {name!r}.{suggest_name(name, _OPTION_KEYS)}")
            changes[name] = value if (name, value) == ("protocol", QUESTION) else parse_value(_OPTION_KEYS[name], value)
        result = dataclasses.replace(self, **changes)
        if result.temperature < 0:
            raise UserError(f"temperature is {result.temperature} but must be at least 0.")
        if result.template and result.template.count(CONTEXT) != 1:
            raise UserError(f"template must be a text that holds {CONTEXT} exactly once.")
        return result

    def build_protocol(self, tokenizer: Tokenizer) -> PredictionProtocol:
        config = TaskConfig(
            protocol=self.protocol,
            max_context=self.max_context,
            cue_tokens=self.cue_tokens,
            answer_tokens=self.answer_tokens,
            needs_think_end=self.needs_think_end,
        )
        return make_protocol(tokenizer, config, self.max_tokens, self.template)
