"""Small models, tokenizers and configs for the tests."""

import json
import unittest.mock

import jax
import numpy as np
import pytest
import sentencepiece
import tokenizers
from etils import epath
from flax import traverse_util

import rpt_jax
from rpt_jax.algorithms import update
from rpt_jax.assembly.experiment import initialize_config
from rpt_jax.assembly.factory import open_experiment
from rpt_jax.batch import Grade, Problem, Prompt, Rollout, SamplingParams, Stream, TokenSequence
from rpt_jax.config.options import DataConfig, MeshConfig, RolloutConfig, flatten_config
from rpt_jax.corpus.documents import read_corpus
from rpt_jax.corpus.split import SPLIT_VERSION, Split
from rpt_jax.distributed.hardware import BlockSizes
from rpt_jax.distributed.sharding import make_mesh
from rpt_jax.model import layout, safetensor_files
from rpt_jax.model.architecture import Architecture
from rpt_jax.model.families import parse_architecture
from rpt_jax.model.transformer import Transformer
from rpt_jax.rollout.engine import RolloutEngine

TEXTS = read_corpus(DataConfig(path=rpt_jax.SAMPLE_CORPUS)).texts
# So small that every test crosses block, chunk and page boundaries.
BLOCK_SIZES = BlockSizes(
    attention=16,
    row_multiple=16,
    head_chunk=8,
    microbatch=64,
    page_size=4,
    queries=8,
    max_slots=8,
    slot_multiple=8,
    decode_chunk=4,
)
ARCHITECTURE = Architecture(2, 32, 64, head_count=4, kv_head_count=2, head_dim=8, padded_vocab_size=32, qkv_bias=True)
MODEL_CONFIG = {
    "model_type": "qwen2",
    "architectures": ["Qwen2ForCausalLM"],
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 416,
    "tie_word_embeddings": False,
}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
R1 = "{{ bos_token }}{% for m in messages %}<|User|>{{ m.content }}{% endfor %}<|Assistant|><think>\n{{ '' }}"


def write_json(path, content):
    path.write_text(json.dumps(content))


def update_json(path, **changes):
    write_json(path, json.loads(path.read_text()) | changes)


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def train_byte_level_tokenizer(size=400):
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(TEXTS, vocab_size=size, show_progress=False)
    return tokenizer


def write_chatml_tokenizer(directory):
    tokenizer = train_byte_level_tokenizer()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer.save(str(directory / "tokenizer.json"))
    options = {"eos_token": "<|im_end|>", "chat_template": CHATML, "tokenizer_class": "PreTrainedTokenizerFast"}
    write_json(directory / "tokenizer_config.json", options)
    write_json(directory / "generation_config.json", {"eos_token_id": [402, 400]})


def write_r1_tokenizer(directory):
    tokenizer = train_byte_level_tokenizer()
    tokenizer.add_special_tokens(["<|end|>", "<|begin|>"])
    tokenizer.add_tokens(["<|User|>", "<|Assistant|>", "<think>", "</think>"])
    tokenizer.save(str(directory / "tokenizer.json"))
    roles = {"bos_token": {"content": "<|begin|>", "__type": "AddedToken"}, "eos_token": "<|end|>"}
    options = {"add_bos_token": True, "chat_template": R1, "tokenizer_class": "LlamaTokenizerFast"}
    write_json(directory / "tokenizer_config.json", roles | options)
    if (directory / "config.json").exists():
        update_json(directory / "config.json", bos_token_id=400, eos_token_id=400)


def write_sentencepiece(directory):
    """A bare `tokenizer.model` like Llama 2's: BPE with a dummy prefix and byte fallback."""
    with open(directory / "tokenizer.model", "wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([*TEXTS, *["Hello world"] * 900]),
            model_writer=file,
            model_type="bpe",
            vocab_size=416,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            user_defined_symbols=["</think>"],
            minloglevel=2,
        )


def write_tfds(directory, texts):
    """Prepares the TFDS data set `notes` in `folder`."""
    tfds = pytest.importorskip("tensorflow_datasets", reason="It has no build for Python 3.15.")

    with tfds.core.registered.skip_registration():

        class Notes(tfds.core.GeneratorBasedBuilder):
            VERSION = tfds.core.Version("1.0.0")

            def _info(self):
                features = tfds.features.FeaturesDict({"text": tfds.features.Text(), "meta": {"number": np.int64}})
                return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

            def _split_generators(self, manager):
                return {"train": self._generate_examples()}

            def _generate_examples(self):
                return enumerate({"text": text, "meta": {"number": number}} for number, text in enumerate(texts))

    with unittest.mock.patch.object(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True):
        builder = Notes(data_dir=directory, file_format="array_record")
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))


def make_test_mesh(data=1, fsdp=1, tensor=1):
    return make_mesh(MeshConfig(data, fsdp, tensor), jax.devices()[: data * fsdp * tensor])


def make_model(architecture=ARCHITECTURE, vocab_size=30, mesh=None, **options):
    return Transformer(
        architecture, vocab_size, mesh or make_test_mesh(), options.pop("block_sizes", BLOCK_SIZES), **options
    )


def shard_params(model, params):
    return jax.device_put(params, layout.get_shardings(layout.get_sharded_shapes(params, model.mesh, "float32")))


def make_params(model, seed=0, scale=0.2):
    """Every parameter is random, biases and norms too, so that a mistake in any of them shows."""
    rng = np.random.default_rng(seed)

    def sample_param(path, shape):
        return (scale * rng.standard_normal(shape.shape) + ("norm" in path[-2])).astype(np.float32)

    return shard_params(model, traverse_util.path_aware_map(sample_param, layout.get_param_shapes(model.architecture)))


def make_scripted_params(model, logits):
    """Returns parameters for which the logits after token `t` are `logits[t]`, or `logits` if it is one row."""
    size = model.architecture.hidden_size
    params = jax.tree.map(lambda shape: np.zeros(shape.shape, np.float32), layout.get_param_shapes(model.architecture))
    params["params"]["embed_tokens"]["weight"] += 1000 * np.eye(size)
    params["params"]["norm"]["weight"] += size**-0.5
    params["params"]["lm_head"]["weight"] += np.broadcast_to(logits, (size, size)).T
    return shard_params(model, params)


def write_model(directory, write_tokenizer, seed=0, scale=0.6, **changes):
    write_json(directory / "config.json", MODEL_CONFIG | changes)
    write_tokenizer(directory)
    params = make_params(make_model(parse_architecture(MODEL_CONFIG | changes, "tiny")), seed, scale)
    safetensor_files.write_params(epath.Path(directory), params, is_writer=True)
    return directory


def sample_rollouts(model, params, prompts, sampling_params=None, group_size=4, step=1, seed=0, **options):
    """Returns each prompt's rollouts. A prompt is a `Prompt` or its IDs, and `options` are those of `RolloutConfig`."""
    prompts = [prompt if isinstance(prompt, Prompt) else Prompt(np.array(prompt, np.int32)) for prompt in prompts]
    sampling_params = sampling_params or SamplingParams(40, max_thought_tokens=12, stop_ids=frozenset({1}))
    engine = RolloutEngine(model, sampling_params, RolloutConfig(**options), seed, free_bytes=2**30)
    with engine.load_params(params):
        groups = engine.generate_groups(list(map(Problem, prompts)), lambda *_: Grade(), group_size, Stream.TRAIN, step)
    return [group.rollouts for group in groups]


def make_rollout(response_ids, response_mask=None, prompt_ids=(0,), truncated=False, **fields):
    """Returns a rollout of one sequence. By default every token counts as sampled."""
    return Rollout((TokenSequence.build(prompt_ids, response_ids, response_mask, **fields),), truncated)


def compute_gradient(model, params, examples, *loss):
    """Returns the gradient, and the metrics that a step would log about it."""
    gradient, outputs = update.compute_gradient(model, params, examples, *loss)
    return gradient, update.summarize_outputs(examples, outputs)


def compute_parity_reward(prediction, continuation):
    """A reward that even a random model earns about half the time."""
    return float(sum(prediction or b"") % 2)


def compute_sparse_reward(prediction, continuation):
    """The same, but never earned at about half of the positions."""
    return compute_parity_reward(prediction, continuation) * (sum(continuation[0]) % 2)


def make_config(directory):
    config = rpt_jax.default_config()
    config.model.name = str(directory)
    config.data.update(path=rpt_jax.SAMPLE_CORPUS, max_documents=12, heldout_documents=4)
    config.data.split_seed = 4  # With this split, each of the first steps has a group with reward variance.
    config.task.update(protocol="continue", reward="tiny:compute_parity_reward", max_context=16, cue_tokens=2)
    config.rollout.update(group_size=4, max_tokens=4, slots=8)
    config.train.update(steps=3, positions_per_step=2)
    config.optim.learning_rate = 1e-3
    config.eval.positions = 8
    config.log.rollouts = -1
    return config


def build_split(is_heldout):
    return Split(SPLIT_VERSION, 0, np.array(is_heldout), np.array(is_heldout), np.zeros(0, np.uint64))


def make_trainer(config):
    """Returns a trainer for `config`, and its initial parameters."""
    experiment = open_experiment(initialize_config(config))
    return experiment.build_trainer(), experiment.policy.load_initial_params()


def format_flags(config):
    """Returns `config` as command-line flags."""

    def format_value(value):
        if isinstance(value, dict):
            return json.dumps(value)
        return ",".join(map(str, value)) if isinstance(value, tuple) else value

    options = flatten_config(config.to_dict())
    return ["--config=quickstart", *(f"--config.{key}={format_value(value)}" for key, value in options.items())]
