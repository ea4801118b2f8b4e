"""Every option, with its default, its meaning and its limits."""

import copy
import dataclasses
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rpt_jax.errors import UserError, suggest_name

ENTROPY_TOP_K = 16
SWITCH = ("auto", "on", "off")
FORCE_ANSWER_MODES = ("never", "at_cap", "always")
INFORMATION_GAIN = "information_gain"
LIKELIHOOD_REWARDS = ("expected_accuracy", "log_likelihood", "marginal_log_likelihood")
HOOK = "module:function"  # Among an option's `choices`, it stands for any function of the user's.
HOOK_KEYS = ("task.reward", "task.selection", "grpo.advantage")

# A string holds its entries as the flag does, separated by commas.
StringList = str | tuple[str, ...]


@dataclass(frozen=True)
class Option:
    default: Any
    meaning: str
    resumable: bool = False  # Whether a resumed run may change it.
    item_type: type | None = None  # Set for a list. The limits then apply to each item.
    choices: tuple[str, ...] = ()
    min: float | None = None
    max: float | None = None
    above: float | None = None


def define_option(default: Any, meaning: str, **attributes: Any) -> Any:
    """Returns the dataclass field for an option. `attributes` are the other fields of `Option`."""
    metadata = {"option": Option(default, meaning, **attributes)}
    return dataclasses.field(default_factory=lambda: copy.copy(default), metadata=metadata)


def is_hook(value: Any) -> bool:
    return isinstance(value, str) and ":" in value


@dataclass(frozen=True)
class ModelConfig:
    # Names and paths are resumable because a resumed run compares the fingerprints of their content.
    name: str = define_option("", "Hub id, Hugging Face directory or Orbax export.", resumable=True)
    init: str = define_option(
        "pretrained",
        "The initial weights; random needs only model.name's config.json and tokenizer.",
        choices=("pretrained", "random"),
    )
    dtype: str = define_option(
        "auto",
        "Compute dtype; auto is bfloat16 on a TPU and on a GPU from Ampere on, else float32.",
        choices=("auto", "float32", "bfloat16"),
    )
    remat: str = define_option(
        "auto",
        "Recompute layers in the backward pass; auto does so where memory requires it.",
        choices=SWITCH,
        resumable=True,
    )
    attention: str = define_option(
        "auto",
        "Attention back end; auto is cudnn on a GPU that has it, pallas on a TPU, else xla.",
        choices=("auto", "xla", "cudnn", "pallas"),
        resumable=True,
    )
    lora_rank: int = define_option(0, "If above 0, train LoRA adapters of this rank and freeze the rest.", min=0)
    lora_alpha: float = define_option(32.0, "LoRA's update is scaled by lora_alpha / lora_rank.", above=0)


@dataclass(frozen=True)
class ProxyConfig:
    name: str = define_option("", "The model that scores entropy; empty means model.name.", resumable=True)
    heldout_name: str = define_option("", "Scores the held-out documents; empty means the same model.", resumable=True)
    window: int = define_option(2048, "Tokens per scoring window; windows overlap by a quarter.", min=8)


@dataclass(frozen=True)
class DataConfig:
    path: StringList = define_option(
        "", "The sources: each a file, directory, glob or tfds:<name>.", item_type=str, resumable=True
    )
    fields: StringList = define_option(
        "",
        "Text fields, joined by a blank line; semicolons separate sources; empty detects the usual ones.",
        item_type=str,
        resumable=True,
    )
    weights: tuple[float, ...] = define_option(
        (), "Each source's relative number of training positions; empty pools them.", item_type=float, above=0
    )
    text_unit: str = define_option(
        "auto",
        "A document in plain text; auto is a paragraph of a lone file, or else each file.",
        choices=("auto", "file", "paragraph", "line"),
    )
    split: str = define_option("train", "The split to read, of a source that has several.")
    max_documents: int = define_option(0, "Maximum documents to read, divided among the sources; 0 reads all.", min=0)
    document_sampling: str = define_option(
        "first", "Which documents data.max_documents keeps of a source.", choices=("first", "uniform")
    )
    heldout_documents: int = define_option(
        200, "Documents excluded from training, for evaluation; divided equally among the sources.", min=0
    )
    split_seed: int = define_option(
        0, "Selects the sampled documents and the held-out documents and positions.", min=0, max=2**31 - 1
    )


@dataclass(frozen=True)
class TaskConfig:
    protocol: str = define_option(
        "boxed", "How the model gives its prediction.", choices=("boxed", "continue", "thought_prefix")
    )
    template: str = define_option(
        "", "v0 to v6, or a file that holds {context}; empty is the protocol's own wording.", resumable=True
    )
    reward: str = define_option(
        "prefix",
        "What a rollout earns.",
        choices=("prefix", "first_token", "dense", "conditional_dense", INFORMATION_GAIN, *LIKELIHOOD_REWARDS, HOOK),
    )
    reward_kwargs: dict[str, Any] = define_option({}, "A JSON object of further keyword arguments of your reward.")
    selection: str = define_option(
        "entropy",
        "High-entropy positions; of those, where thoughts matter; any position; or one per document in turn.",
        choices=("entropy", "prioritized", "random", "one_per_document", HOOK),
    )
    entropy_threshold: float = define_option(1.0, "Train where the proxy's entropy exceeds this many nats.", min=0)
    top_fraction: float = define_option(
        0.0, "If above 0, train on this fraction of highest-entropy positions instead.", min=0, max=1
    )
    min_context: int = define_option(8, "Positions with fewer context tokens are excluded.", min=1)
    max_context: int = define_option(1024, "Maximum context tokens in a prompt; the oldest are dropped.", min=4)
    needs_think_end: str = define_option(
        "auto",
        "Only an answer after </think> counts; auto if the prompt or the response opened a thought.",
        choices=SWITCH,
    )
    cue_tokens: int = define_option(8, "continue: context tokens repeated in the answer prefix.", min=1)
    answer_tokens: int = define_option(
        1, "Tokens predicted after the answer prefix or in a forced box, and directly.", min=1
    )
    grading_seconds: float = define_option(
        3.0, "rlvr: an answer that takes more CPU time to grade is wrong.", above=0, resumable=True
    )

    @property
    def samples_answer(self) -> bool:
        """Whether training samples an answer. Otherwise the reward is computed from the policy's probabilities."""
        return self.reward not in (INFORMATION_GAIN, *LIKELIHOOD_REWARDS)

    @property
    def uses_threshold(self) -> bool:
        return self.selection in ("entropy", "prioritized")

    @property
    def needs_entropies(self) -> bool:
        """Whether the selection reads the entropies of the training documents."""
        return self.selection not in ("random", "one_per_document")


@dataclass(frozen=True)
class RolloutConfig:
    group_size: int = define_option(8, "Rollouts per position; GRPO compares them with each other.", min=2)
    temperature: float = define_option(0.8, "Sampling temperature, also used in the loss.", above=0)
    max_tokens: int = define_option(1024, "Maximum tokens of a response (boxed) or of a thought.", min=0)
    force_answer: str = define_option(
        "never",
        "boxed: open a box for a response without one, if it was truncated or always.",
        choices=FORCE_ANSWER_MODES,
    )
    slots: int = define_option(
        0, "Rollouts decoded at once per replica; 0 is the platform's default.", min=0, resumable=True
    )
    cache_tokens: int = define_option(0, "KV cache tokens per replica; 0 fits the memory.", min=0, resumable=True)
    tensor: int = define_option(
        0, "Devices per replica in sampling; 0 is the fastest by `plan`.", min=0, resumable=True
    )


@dataclass(frozen=True)
class TrainConfig:
    method: str = define_option(
        "rpt", "rpt; ntp, plain next-token training; or rlvr, GRPO on questions.", choices=("rpt", "ntp", "rlvr")
    )
    steps: int = define_option(1000, "Training steps.", min=0, resumable=True)
    positions_per_step: int = define_option(256, "Groups per step; examples per warm-up or ntp step.", min=1)
    positions_per_document: int = define_option(
        1, "Positions sampled together from a document, to share its prefix.", min=1
    )
    format_steps: int = define_option(0, "Steps of the supervised warm-up before GRPO.", min=0)
    format_learning_rate: float = define_option(1e-4, "Learning rate of those steps.", above=0)
    demonstrations_path: str = define_option(
        "",
        "Records of context, thought and continuation for the warm-up; empty teaches only the response format.",
        resumable=True,
    )
    format_next_token_weight: float = define_option(
        0.0, "Weight of a next-token loss on the corpus in the warm-up.", min=0
    )
    dynamic_from: int = define_option(
        0, "From this step, resample groups without reward variance; 0 never does.", min=0
    )
    dynamic_retries: int = define_option(3, "Maximum extra batches of such a step.", min=0)
    max_staleness: int = define_option(
        0, "Updates that a trained token may be old; above 0, a step carries unfinished groups over.", min=0
    )
    next_token_weight: float = define_option(0.0, "Weight of a next-token loss on the prompts' contexts.", min=0)
    final_budget_share: float = define_option(
        1.0, "rollout.max_tokens decays to this fraction of itself.", above=0, max=1
    )
    curriculum: str = define_option(
        "off", "Move from the easiest positions to the hardest.", choices=("off", "easy_to_hard")
    )
    schedule_steps: int = define_option(0, "Steps that the decay and the curriculum span; 0 is train.steps.", min=0)
    microbatch_tokens: int = define_option(
        0, "Tokens per device and pass; 0 is the platform's default.", min=0, resumable=True
    )
    max_logprob_gap: float = define_option(
        0.0, "A larger logprob_gap_mean stops the run; 0 is 0.02 in float32, 0.25 in bfloat16.", min=0, resumable=True
    )
    accept_code: str = define_option(
        "", "Resume although the code of a hook was edited; the error prints the value to give.", resumable=True
    )

    def get_progress(self, step: int) -> float:
        """Returns the fraction of `schedule_steps` that is complete at `step`."""
        return min(step / max(self.schedule_steps, 1), 1.0)


@dataclass(frozen=True)
class GrpoConfig:
    advantage: str = define_option(
        "standardised",
        "The reward less its group's mean, over the group's std or not; or less the mean of the others.",
        choices=("standardised", "centred", "leave_one_out", HOOK),
    )
    average: str = define_option(
        "token", "Average the loss over all tokens, or within each sequence first.", choices=("token", "sequence")
    )
    kl_coefficient: float = define_option(0.0, "Weight of the KL to the model of step 0; 0 keeps no copy of it.", min=0)
    entropy_coefficient: float = define_option(0.0, "Weight of the entropy bonus.", min=0)
    updates_per_batch: int = define_option(
        1, "Optimiser steps on each batch; those after the first are clipped.", min=1
    )
    clip_low: float = define_option(0.2, "The probability ratio is clipped below at 1 minus this.", min=0, max=1)
    clip_high: float = define_option(0.2, "And above at 1 plus this.", min=0)

    @property
    def trains_on_all_rollouts(self) -> bool:
        """Whether rollouts with advantage 0 have a gradient too."""
        return bool(self.kl_coefficient or self.entropy_coefficient)


@dataclass(frozen=True)
class RlpConfig:
    lookahead: int = define_option(1, "Tokens whose information gain is the reward.", min=1)
    ema_decay: float = define_option(
        0.0, "Measure the logged gain against an average of the weights; 0 keeps no copy.", min=0, max=1
    )


@dataclass(frozen=True)
class OptimConfig:
    learning_rate: float = define_option(1e-6, "AdamW's learning rate.", min=0)
    warmup_steps: int = define_option(0, "GRPO steps over which the learning rate rises linearly.", min=0)
    schedule: str = define_option("constant", "How it decays after that.", choices=("constant", "linear", "cosine"))
    decay_steps: int = define_option(0, "Steps, the warm-up included, that the decay spans; 0 is train.steps.", min=0)
    final_rate_share: float = define_option(
        0.0, "The fraction of the learning rate at which the decay ends.", min=0, max=1
    )
    weight_decay: float = define_option(0.01, "AdamW's decay, on every trained parameter.", min=0)
    clip_norm: float = define_option(0.2, "Largest global gradient norm; 0 does not clip.", min=0)
    max_skipped: int = define_option(3, "Non-finite gradients in a row that stop the run.", min=1, resumable=True)


@dataclass(frozen=True)
class MeshConfig:
    data: int = define_option(1, "Data-parallel replicas; -1 takes the remaining devices.", min=-1, resumable=True)
    fsdp: int = define_option(-1, "Shards of the stored parameters; -1 likewise.", min=-1, resumable=True)
    tensor: int = define_option(1, "Shards of each layer's computation; -1 likewise.", min=-1, resumable=True)


@dataclass(frozen=True)
class ClusterConfig:
    processes: int = define_option(
        0, "Processes in the run; 0 takes them from a TPU pod or Slurm.", min=0, resumable=True
    )
    process_id: int = define_option(0, "This process's index, from 0.", min=0, resumable=True)
    coordinator: str = define_option("", "host:port on which process 0 listens.", resumable=True)
    timeout_seconds: int = define_option(60, "Heartbeat timeout of a process.", min=5, resumable=True)


@dataclass(frozen=True)
class CheckpointConfig:
    every: int = define_option(
        100, "Steps between checkpoints, beside the first and last; 0: none.", min=0, resumable=True
    )
    minutes: float = define_option(15.0, "Also save once this long has passed; 0: never.", min=0, resumable=True)
    keep: int = define_option(2, "Newest checkpoints kept; 0 keeps all.", min=0, resumable=True)


@dataclass(frozen=True)
class EvalConfig:
    every: int = define_option(
        100, "Steps between evaluations, beside the first and last; 0: none.", min=0, resumable=True
    )
    positions: int = define_option(
        1000, "Held-out positions, divided equally among the sources; 0 turns evaluation off.", min=0, resumable=True
    )
    path: StringList = define_option(
        "", "Sources to evaluate on, in place of the held-out documents.", item_type=str, resumable=True
    )
    fields: StringList = define_option(
        "", "Their text fields; empty is data.fields if that names one set.", item_type=str, resumable=True
    )
    split: str = define_option("", "Their split; empty is data.split.", resumable=True)
    steps: tuple[int, ...] = define_option((), "Further steps to evaluate at.", item_type=int, min=0, resumable=True)
    samples: int = define_option(1, "Rollouts per position; above 1, also the k of Pass@k.", min=1, resumable=True)
    temperature: float = define_option(
        -1.0, "Temperature in evaluation; 0 is greedy, and -1 is rollout.temperature.", min=-1, resumable=True
    )
    max_tokens: int = define_option(0, "Maximum tokens in evaluation; 0 is rollout.max_tokens.", min=0, resumable=True)
    force_answer: str = define_option(
        "same", "In evaluation; same is rollout.force_answer.", choices=("same", *FORCE_ANSWER_MODES), resumable=True
    )


@dataclass(frozen=True)
class ZeroshotConfig:
    path: str = define_option("", "Multiple-choice questions in MMLU-Pro's or SuperGPQA's format.", resumable=True)
    mode: str = define_option(
        "reasoning", "Answer at once, or after thinking.", choices=("direct", "reasoning"), resumable=True
    )
    max_questions: int = define_option(
        0, "Size of a uniform sample, which data.split_seed selects; 0 takes all.", min=0, resumable=True
    )
    max_tokens: int = define_option(12_288, "Maximum response tokens in reasoning mode.", min=1, resumable=True)


@dataclass(frozen=True)
class PriceConfig:
    larger_model: str = define_option("", "Another model, whose direct prediction gets a row.", resumable=True)
    votes: int = define_option(5, "Minimum samples in the majority vote.", min=2, resumable=True)
    control_learning_rate: float = define_option(
        0.0, "Learning rate of the next-token control; 0 is optim.learning_rate.", min=0, resumable=True
    )


@dataclass(frozen=True)
class LogConfig:
    direct_every: int = define_option(10, "Steps between logs of direct accuracy; 0: none.", min=0, resumable=True)
    rollouts: int = define_option(4, "Groups written per step; -1 writes all.", min=-1, resumable=True)
    profile_step: int = define_option(0, "Write a profiler trace of this step; 0: of none.", min=0, resumable=True)
    wandb_project: str = define_option("", "Also send metrics to this Weights & Biases project.", resumable=True)


@dataclass(frozen=True)
class ExportConfig:
    dtype: str = define_option(
        "float32",
        "Dtype of exported weights; bfloat16 rounds small updates away.",
        choices=("float32", "bfloat16"),
        resumable=True,
    )


@dataclass(frozen=True)
class SweepConfig:
    variations: dict[str, Any] = define_option(
        {}, 'Named sets of options, as in {"base": {}, "long": {"rollout.max_tokens": 64}}.', resumable=True
    )
    grid: dict[str, Any] = define_option(
        {}, 'Values of which each combination is run, as in {"optim.learning_rate": [1e-6, 1e-5]}.', resumable=True
    )
    seeds: tuple[int, ...] = define_option(
        (), "Each config runs with each of these; empty is seed.", item_type=int, min=0, max=2**31 - 1, resumable=True
    )


@dataclass(frozen=True)
class Config:
    """The validated, immutable form of a user's `ml_collections` config."""

    seed: int = define_option(0, "Seeds every random choice except the split.", min=0, max=2**31 - 1)
    model: ModelConfig = dataclasses.field(default_factory=ModelConfig)
    proxy: ProxyConfig = dataclasses.field(default_factory=ProxyConfig)
    data: DataConfig = dataclasses.field(default_factory=DataConfig)
    task: TaskConfig = dataclasses.field(default_factory=TaskConfig)
    rollout: RolloutConfig = dataclasses.field(default_factory=RolloutConfig)
    train: TrainConfig = dataclasses.field(default_factory=TrainConfig)
    grpo: GrpoConfig = dataclasses.field(default_factory=GrpoConfig)
    rlp: RlpConfig = dataclasses.field(default_factory=RlpConfig)
    optim: OptimConfig = dataclasses.field(default_factory=OptimConfig)
    mesh: MeshConfig = dataclasses.field(default_factory=MeshConfig)
    cluster: ClusterConfig = dataclasses.field(default_factory=ClusterConfig)
    checkpoint: CheckpointConfig = dataclasses.field(default_factory=CheckpointConfig)
    eval: EvalConfig = dataclasses.field(default_factory=EvalConfig)
    zeroshot: ZeroshotConfig = dataclasses.field(default_factory=ZeroshotConfig)
    price: PriceConfig = dataclasses.field(default_factory=PriceConfig)
    log: LogConfig = dataclasses.field(default_factory=LogConfig)
    export: ExportConfig = dataclasses.field(default_factory=ExportConfig)
    sweep: SweepConfig = dataclasses.field(default_factory=SweepConfig)

    @property
    def uses_eval_path(self) -> bool:
        return bool(self.eval.path and self.eval.positions)

    @property
    def evaluation_data(self) -> DataConfig:
        """How to read `eval.path`."""
        has_common_fields = ";" not in "".join(self.data.fields)
        return DataConfig(
            path=self.eval.path,
            fields=self.eval.fields or (self.data.fields if has_common_fields else ""),
            text_unit=self.data.text_unit,
            split=self.eval.split or self.data.split,
        )

    @property
    def evaluation_rollout(self) -> RolloutConfig:
        """`rollout` with the overrides of `eval`."""
        rollout = self.rollout
        return dataclasses.replace(
            rollout,
            temperature=rollout.temperature if self.eval.temperature < 0 else self.eval.temperature,
            max_tokens=self.eval.max_tokens or rollout.max_tokens,
            force_answer=rollout.force_answer if self.eval.force_answer == "same" else self.eval.force_answer,
        )

    def get_max_thought_tokens(self, step: int) -> int:
        """Returns `rollout.max_tokens` after its decay to `train.final_budget_share`."""
        return math.ceil(
            round(self.rollout.max_tokens * self.train.final_budget_share ** self.train.get_progress(step), 6)
        )


def _iterate_options(section: Any, prefix: str = "") -> Iterator[tuple[str, Option]]:
    for field in dataclasses.fields(section):
        if "option" in field.metadata:
            yield prefix + field.name, field.metadata["option"]
        else:
            yield from _iterate_options(field.type, f"{field.name}.")


OPTIONS = dict(_iterate_options(Config))


def find_option(key: str) -> Option:
    if key not in OPTIONS:
        raise UserError(f"There is no option {key!r}.{suggest_name(key, OPTIONS)}")
    return OPTIONS[key]


def flatten_config(config: Config | Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns `{"a": {"b": 1}}` as `{"a.b": 1}`. An option whose value is a dictionary stays whole."""
    flat = {}
    for name, value in (dataclasses.asdict(config) if isinstance(config, Config) else config).items():
        is_section = isinstance(value, Mapping) and prefix + name not in OPTIONS
        flat.update(flatten_config(value, f"{prefix}{name}.") if is_section else {prefix + name: value})
    return flat
