"""Times reading and tokenizing against `tokenizers` alone, and scoring and sampling on corpora of increasing size.

    python benchmarks/corpus.py --corpus omni_math.jsonl

The larger corpora repeat the documents of `--corpus` with their words shuffled. Their proxy is a tiny random model,
so that its forward pass does not hide rpt_jax's overhead.
"""

import argparse
import concurrent.futures
import itertools
import json
import multiprocessing
import os
import re
import statistics
import tempfile
import threading
import time
from pathlib import Path

import jax
import numpy as np
import tokenizers
import workload
from etils import epath

import rpt_jax
from rpt_jax import hub
from rpt_jax.assembly.corpus import CorpusExperiment
from rpt_jax.assembly.experiment import initialize_config
from rpt_jax.config.options import DataConfig
from rpt_jax.corpus.documents import read_corpus
from rpt_jax.index.builder import build_index
from rpt_jax.model import layout, safetensor_files
from rpt_jax.model.families import parse_architecture
from rpt_jax.task.contamination import find_contaminated

PROXY_CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 1,
    "vocab_size": 288,
    "tie_word_embeddings": True,
}
PROXY_WINDOW = 256
TOKENIZED_CHARACTER_COUNT = 10**7
SAMPLED_STEP_COUNT = 50
SCORING_COLUMNS = (
    "Tokens",
    "Shards",
    "Seconds",
    "Of those, leak check",
    "Peak MiB",
    "First batch, ms",
    "Median batch, ms",
)


class MemoryMonitor(threading.Thread):
    """Polls this process's anonymous resident memory, which excludes the memory-mapped shards."""

    def __init__(self):
        super().__init__(daemon=True)
        self.peak_kib = 0
        self.stop_event = threading.Event()

    def run(self):
        while not self.stop_event.wait(0.05):
            status = Path("/proc/self/status").read_text()
            self.peak_kib = max(self.peak_kib, int(re.search(r"RssAnon:\s*(\d+)", status)[1]))


def measure_seconds(function, *arguments):
    start_time = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_time


def write_corpus(path, texts, character_count):
    rng = np.random.default_rng(0)
    with open(path, "w") as file:
        for text in itertools.cycle(texts):
            words = text.split(" ")
            rng.shuffle(words)
            file.write(json.dumps({"text": " ".join(words)}) + "\n")
            character_count -= len(text)
            if character_count <= 0:
                return str(path)


def write_proxy(directory, texts):
    """Writes the proxy model, and returns its tokenizer's mean number of characters per token on `texts`."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts[:200], vocab_size=PROXY_CONFIG["vocab_size"], show_progress=False)
    tokenizer.save(str(directory / "tokenizer.json"))
    (directory / "config.json").write_text(json.dumps(PROXY_CONFIG))
    rng = np.random.default_rng(0)
    shapes = layout.get_param_shapes(parse_architecture(PROXY_CONFIG, "proxy"))
    params = jax.tree.map(lambda param: rng.standard_normal(param.shape, np.float32), shapes)
    params = jax.device_put(params, jax.NamedSharding(jax.make_mesh((1,), ("device",)), jax.P()))
    safetensor_files.write_params(epath.Path(directory), params, is_writer=True)
    return sum(map(len, texts)) / sum(map(len, tokenizer.encode_batch(texts)))


def time_tokenization(corpus_path, tokenizer_name, cache_directory):
    """Returns the best of two times: rpt_jax's from file to shards on disk, and the library's on texts in memory."""
    tokenizer = rpt_jax.load_tokenizer(tokenizer_name)
    texts = read_corpus(DataConfig(path=corpus_path)).texts
    tokenizer_path = hub.resolve_model_directory(tokenizer_name) / "tokenizer.json"
    library_tokenizer = tokenizers.Tokenizer.from_file(str(tokenizer_path))

    def build_uncached_index():
        os.environ["RPT_JAX_CACHE"] = tempfile.mkdtemp(dir=cache_directory)
        build_index(read_corpus(DataConfig(path=corpus_path)), tokenizer, None)

    methods = {
        "rpt_jax": build_uncached_index,
        "encode_batch": lambda: library_tokenizer.encode_batch(texts),
        "encode_batch_fast": lambda: library_tokenizer.encode_batch_fast(texts),
    }
    repeats = [{name: measure_seconds(method) for name, method in methods.items()} for _ in range(2)]
    return {name: min(seconds[name] for seconds in repeats) for name in methods}


def check_contamination(experiment, task):
    is_evaluated = experiment.split.is_evaluated
    spans = zip(task.index.starts[:-1][is_evaluated], task.index.starts[1:][is_evaluated], strict=True)
    offsets = np.concatenate([np.arange(start + task.config.task.min_context, end) for start, end in spans])
    find_contaminated(offsets, task.index, is_evaluated, (), task.tokenizer)


def time_scoring(corpus_path, proxy_directory, cache_directory):
    """Returns the cells of `SCORING_COLUMNS`. Call it in a new process, since it measures that process's memory."""
    os.environ["RPT_JAX_CACHE"] = str(cache_directory)
    monitor = MemoryMonitor()
    monitor.start()
    config = rpt_jax.default_config()
    config.model.name = str(proxy_directory)
    config.data.path = corpus_path
    config.proxy.window = PROXY_WINDOW
    config.task.max_context = 256
    config.rollout.max_tokens = 256

    start_time = time.perf_counter()
    experiment = CorpusExperiment(initialize_config(config))
    task = experiment.build_task(experiment.score_corpus())
    scoring_seconds = time.perf_counter() - start_time
    batch_seconds = [measure_seconds(task.sample_problems, step) for step in range(1, SAMPLED_STEP_COUNT + 1)]
    contamination_seconds = measure_seconds(check_contamination, experiment, task)
    monitor.stop_event.set()
    return [
        f"{task.index.size:,}",
        f"{len(task.index.paths)}",
        f"{scoring_seconds:.0f}",
        f"{contamination_seconds:.1f}",
        f"{monitor.peak_kib / 1024:.0f}",
        f"{1000 * batch_seconds[0]:.0f}",
        f"{1000 * statistics.median(batch_seconds):.1f}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--corpus", default=rpt_jax.SAMPLE_CORPUS)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--millions", type=float, nargs="*", default=[10, 100], help="tokens in each scored corpus")
    arguments = parser.parse_args()
    texts = read_corpus(DataConfig(path=arguments.corpus)).texts
    rows = []
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        corpus_path = write_corpus(directory / "corpus.jsonl", texts, TOKENIZED_CHARACTER_COUNT)
        seconds_by_method = time_tokenization(corpus_path, arguments.tokenizer, directory)
        characters_per_token = write_proxy(directory, texts)
        for millions in arguments.millions:
            corpus_path = write_corpus(directory / "corpus.jsonl", texts, millions * 1e6 * characters_per_token)
            cache_directory = directory / f"cache_{millions}"
            with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
                rows.append(executor.submit(time_scoring, corpus_path, directory, cache_directory).result())
    for method, seconds in seconds_by_method.items():
        print(f"{method}: {seconds:.2f} s; rpt_jax reaches {seconds / seconds_by_method['rpt_jax']:.0%} of its speed")
    workload.print_table(SCORING_COLUMNS, *rows)


if __name__ == "__main__":
    main()
