"""The model card of an export. Users publish it, so it contains no local path and does not name the training data."""

MODEL_CARD_FILE = "README.md"
_METHOD_DESCRIPTIONS = {
    "rpt": "[Reinforcement Pre-Training](https://arxiv.org/abs/2506.08007)",
    "ntp": "next-token training",
    "rlvr": "GRPO on questions with known answers",
}


def format_model_card(hub_id: str | None, method: str, step: int, from_scratch: bool) -> str:
    base_model_line = f"base_model: {hub_id}\n" if hub_id and not from_scratch else ""
    title = (
        "A language model, trained from scratch" if from_scratch else f"{hub_id or 'A language model'}, trained further"
    )
    return f"""---
{base_model_line}pipeline_tag: text-generation
tags:
- rpt_jax
---

# {title}

These are the weights after step {step} of {_METHOD_DESCRIPTIONS[method]}.
They were trained with `rpt_jax`, an independent implementation, and keep the starting model's tokenizer and chat
template. That model's licence still applies. Training may have changed its other abilities and its safety behaviour;
neither was measured.
"""


def format_usage_section(snippet: str, temperature: float) -> str:
    return f"""
## Usage

The model thinks before it predicts, with the prompt that it was trained with. It was evaluated at
temperature {temperature:g}. This code is greedy, as
`rpt_jax.load_model(path).generate_prediction(text, temperature=0)` is.

```python
{snippet}```
"""


def list_possible_cards(hub_id: str | None, step: int, from_scratch: bool) -> list[str]:
    """Returns the card for each training method, for an export whose manifest does not record the method."""
    return [format_model_card(hub_id, method, step, from_scratch) for method in _METHOD_DESCRIPTIONS]
