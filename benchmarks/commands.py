"""Times the commands as a user meets them: in a new process, first with an empty cache and then with a warm one."""

import argparse
import os
import subprocess
import sys
import tempfile
import time

import workload

# The automaton's model and corpus without the warm-up, so that nearly all of the time is overhead.
TINY_FLAGS = [
    "--config=automaton",
    "--config.seed=7",
    "--config.train.format_steps=0",
    "--config.train.demonstrations_path=",
    "--config.train.format_next_token_weight=0",
    "--config.train.format_learning_rate=1e-4",
    "--config.train.steps=30",
]


def time_command(*arguments):
    start_time = time.perf_counter()
    subprocess.run([sys.executable, "-m", "rpt_jax.main", *arguments], check=True, capture_output=True)
    return time.perf_counter() - start_time


def time_commands(flags, workdir):
    stored_config = f"--config={workdir}/config.json"
    commands = {
        "train": [*flags, f"--workdir={workdir}"],
        "eval": [stored_config],
        "export": [stored_config],
        "generate": [workdir, "From A take red green blue gold red red to"],
        "report": [workdir],
        "compare": [workdir, f"--output-directory={workdir}/comparison"],
        "plan": ["--config=paper_14b", "--hardware=v5p-128"],
    }
    return {name: time_command(name, *arguments) for name, arguments in commands.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Flags replace those of the tiny run.")
    flags = parser.parse_known_args()[1] or TINY_FLAGS
    with tempfile.TemporaryDirectory() as directory:
        os.environ["RPT_JAX_CACHE"] = f"{directory}/cache"
        empty, warm = (time_commands(flags, f"{directory}/{name}") for name in ("first", "second"))
    workload.print_table(["command", "empty cache, s", "warm cache, s"], *([n, empty[n], warm[n]] for n in empty))


if __name__ == "__main__":
    main()
