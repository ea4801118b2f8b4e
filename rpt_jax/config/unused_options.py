"""Finds options that are valid but have no effect, given the others. A command warns about them when it starts."""

from rpt_jax.config.options import OPTIONS, Config, flatten_config


def find_unused_options(config: Config) -> list[str]:
    """Returns a sentence for each option that differs from its default and changes nothing."""
    flat = flatten_config(config)
    train, task = config.train, config.task
    is_boxed = task.protocol == "boxed"
    forces_answer = {config.rollout.force_answer, config.evaluation_rollout.force_answer} != {"never"}
    has_schedule = train.final_budget_share < 1 or train.curriculum != "off"
    position_keys = ["task.entropy_threshold", "task.top_fraction", "task.min_context", "proxy.window"]
    evaluation_keys = [
        "eval.path",
        "eval.steps",
        "eval.samples",
        "eval.temperature",
        "eval.max_tokens",
        "eval.force_answer",
    ]
    # Whether the rule applies, the key that is the cause, and the keys that then have no effect.
    rules = [
        (train.method == "rlvr", "train.method", [*position_keys, "task.answer_tokens", "log.direct_every"]),
        (train.method == "ntp", "train.method", ["rollout.group_size", "log.rollouts", "log.direct_every"]),
        (train.method != "rlvr", "train.method", ["task.grading_seconds"]),
        (not config.model.lora_rank, "model.lora_rank", ["model.lora_alpha"]),
        (not config.data.max_documents, "data.max_documents", ["data.document_sampling"]),
        (task.top_fraction > 0, "task.top_fraction", ["task.entropy_threshold"]),
        (task.protocol != "continue", "task.protocol", ["task.cue_tokens"]),
        (is_boxed and not forces_answer, "rollout.force_answer", ["task.answer_tokens"]),
        (not is_boxed and not config.zeroshot.path, "task.protocol", ["task.needs_think_end"]),
        (not train.format_steps, "train.format_steps", ["train.format_learning_rate"]),
        (not train.dynamic_from, "train.dynamic_from", ["train.dynamic_retries"]),
        (not has_schedule, "train.curriculum", ["train.schedule_steps"]),
        (config.grpo.updates_per_batch == 1, "grpo.updates_per_batch", ["grpo.clip_low", "grpo.clip_high"]),
        (config.optim.schedule == "constant", "optim.schedule", ["optim.decay_steps", "optim.final_rate_share"]),
        (not config.eval.positions, "eval.positions", evaluation_keys + ["eval.every"] * (config.eval.every > 0)),
        (config.zeroshot.mode == "direct", "zeroshot.mode", ["zeroshot.max_tokens"]),
        (config.log.profile_step > train.steps, "train.steps", ["log.profile_step"]),
    ]
    causes = {key: cause for applies, cause, keys in reversed(rules) if applies for key in keys}
    return [
        f"{key}={value!r} has no effect with {causes[key]}={flat[causes[key]]}."
        for key, value in flat.items()
        if key in causes and value != OPTIONS[key].default
    ]
