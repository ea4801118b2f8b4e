"""The model card's code, which asks the model in plain `transformers` as `generate_prediction` does.

The prompt is written as token IDs, so it is exact, and no text of a user's template becomes code.
"""

import numpy as np

from rpt_jax.task.prompting import QUESTION, Prompting
from rpt_jax.task.protocols import ContinueProtocol, ThoughtPrefixProtocol
from rpt_jax.task.questions import SOLVING_INSTRUCTION
from rpt_jax.tokenizer.tokenizer import Tokenizer

_SETUP = """import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

path = "."  # This directory, or its hub id.
text = {text!r}
tokenizer = PreTrainedTokenizerFast.from_pretrained(path)
model = AutoModelForCausalLM.from_pretrained(path)
end_ids = {end_ids}
padding_ids = list(range({vocab_size}, model.config.vocab_size))
options = dict(eos_token_id=end_ids or None, suppress_tokens=padding_ids or None)
options |= dict(do_sample=False, repetition_penalty=1.0)


def generate(ids, count):
    inputs = dict(input_ids=torch.tensor([ids]), attention_mask=torch.ones(1, len(ids), dtype=int))
    return model.generate(**inputs, **options, max_new_tokens=count)[0, len(ids) :].tolist() if count else []


"""
_THOUGHT = """context = tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)[-{max_context}:]
prompt = {prefix_ids} + context + {suffix_ids}
thought_ids = [token for token in generate(prompt, {max_tokens}) if token not in end_ids]
"""
_CONTINUATION = """thought = tokenizer.decode(thought_ids)
prediction = tokenizer.decode(generate(answer_input, {answer_tokens}))
"""
_THOUGHT_PREFIX = """text_ids = [token for token in thought_ids if token not in {special_ids}]
answer_input = {bos} + text_ids + {separator_ids} * bool(text_ids) + context
"""
_CONTINUE = "answer_input = prompt + thought_ids + {answer_prefix_ids} + context[-{cue_tokens}:]\n"
_FORCED_BOX = """if "\\\\boxed{{" not in tokenizer.decode(thought_ids):
    thought_ids += {opening_ids}
    thought_ids += generate(prompt + thought_ids, {answer_tokens}) + {closing_ids}
thought, _, box = tokenizer.decode(thought_ids).rpartition("\\\\boxed{{")
thought, prediction = thought.partition("</think>")[0], box.rpartition("}}")[0]
"""
_QUESTION = """question = text + {instruction!r}
if tokenizer.chat_template:
    prompt = tokenizer.apply_chat_template([{{"role": "user", "content": question}}], add_generation_prompt=True)
else:
    prompt = tokenizer(question + "\\n\\n")
thought = tokenizer.decode([token for token in generate(prompt["input_ids"], {max_tokens}) if token not in end_ids])
prediction = thought.rpartition("\\\\boxed{{")[2].rpartition("}}")[0] if "\\\\boxed{{" in thought else ""
"""
_OUTPUT = "print(thought)\nprint(repr(prediction))\n"


def format_usage_snippet(prompting: Prompting, tokenizer: Tokenizer) -> str:
    values = vars(prompting) | {"vocab_size": tokenizer.vocab_size, "end_ids": list(tokenizer.stop_ids)}
    if prompting.protocol == QUESTION:
        values |= {"text": "What is 17 times 23?", "instruction": SOLVING_INSTRUCTION}
        return (_SETUP + _QUESTION + _OUTPUT).format(**values)
    protocol = prompting.build_protocol(tokenizer)
    params = protocol.sampling_params
    values |= {
        "text": "The capital of France is",
        "end_ids": sorted(params.thought_end_ids),
        "prefix_ids": protocol.prefix_ids,
        "suffix_ids": protocol.suffix_ids,
    }
    if isinstance(protocol, ThoughtPrefixProtocol):
        body, special_ids = _THOUGHT_PREFIX + _CONTINUATION, np.flatnonzero(tokenizer.byte_lengths == 0)
        values |= {
            "special_ids": _format_ids(special_ids),
            "bos": tokenizer.bos,
            "separator_ids": protocol.separator_ids,
        }
    elif isinstance(protocol, ContinueProtocol):
        body, think_end_ids = _CONTINUE + _CONTINUATION, [] if params.think_end is None else [params.think_end]
        values["answer_prefix_ids"] = think_end_ids + protocol.answer_prefix_start
    else:
        assert params.box
        body, opening_ids = _FORCED_BOX, params.box.get_opening_ids(np.zeros(0, np.int32))
        values |= {"opening_ids": opening_ids, "closing_ids": params.box.closing_ids}
    return (_SETUP + _THOUGHT + body + _OUTPUT).format(**values)


def _format_ids(ids: np.ndarray) -> str:
    """Returns a list literal of the sorted `ids`, with consecutive ones as ranges."""
    runs = np.split(ids, np.flatnonzero(np.diff(ids) > 1) + 1) if len(ids) else []
    return "[" + ", ".join(f"*range({run[0]}, {run[-1] + 1})" if len(run) > 1 else str(run[0]) for run in runs) + "]"
