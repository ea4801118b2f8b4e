"""The command line: `python -m rpt_jax.main [command] --config=<preset or file> [--config.<key>=<value> ...]`."""

import argparse
import logging
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from ml_collections import ConfigDict

import rpt_jax
from rpt_jax.config.loading import apply_flag, list_presets
from rpt_jax.config.options import OPTIONS
from rpt_jax.config.sweep import expand_sweep
from rpt_jax.config.validation import freeze_config
from rpt_jax.errors import Interrupted, PeerLost, UserError, escape_control_characters, suggest_name
from rpt_jax.files import as_path

COMMANDS = {
    "train": "score the corpus unless it is cached, train, evaluate, export, report; run again, it resumes (default)",
    "sweep": "train each variation and seed that the config lists, and compare them; run again, it resumes",
    "score": "build the entropy index only",
    "eval": "evaluate a checkpoint of the run, or model.name if it has none",
    "generate": "show what a run or model thinks about a text, given as an argument or on standard input",
    "compare": "write tables and figures of the differences between configs, over seeds and documents",
    "export": "export a checkpoint to Hugging Face and Orbax directories",
    "report": "write a run's page; given several run directories, overlay them",
    "scaling": "fit the paper's scaling law to a run's evaluations",
    "templates": "compare the prompt templates by Random@1 and Pass@k",
    "patterns": "count kinds of reasoning in next-token thoughts and in problem solving",
    "zeroshot": "answer multiple-choice questions such as MMLU-Pro's or SuperGPQA's; run again, it resumes",
    "plan": "predict memory, compute and time on named hardware, without weights",
    "price": "measure accuracy against compute for a run and its controls; run again, it resumes",
    "check": "compare each attention kernel with its reference on these devices, and time one step",
    "qualify": "test a new device offline in under 8 minutes: kernels, learning, resume and speed",
}
# Each is an argument of the named commands' functions.
COMMAND_FLAGS: dict[str, tuple[str, type, str]] = {
    "step": ("eval or export", int, "the checkpoint's step (default: the latest)"),
    "index": ("sweep", int, "the one entry to run (default: all, or in a Slurm array the task's index)"),
    "output_directory": ("compare", str, "the directory to write (default: comparison)"),
    "output": (
        "report or qualify",
        str,
        "the file to write (default: report.html, comparison.html, qualification.json)",
    ),
    "responses": ("patterns", int, "responses of each kind (default: 200)"),
    "hardware": ("plan", str, "a TPU slice or GPUs, such as v5p-128 or h100-8"),
    "prompt_tokens": ("plan", int, "mean prompt length to assume"),
    "response_tokens": ("plan", int, "mean response length to assume"),
    "mixed_groups": ("plan", float, "fraction of groups with reward variance to assume"),
    "response_sigma": ("plan", float, "standard deviation of a response's log length to assume"),
    "corpus_tokens": ("plan", int, "size of the corpus to assume, for the time of scoring"),
}


def _build_parser() -> argparse.ArgumentParser:
    commands = "\n".join(f"  {name:11}{meaning}" for name, meaning in COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="python -m rpt_jax.main",
        usage="%(prog)s [command] --config=CONFIG [--workdir=DIRECTORY] [--config.KEY=VALUE ...]\n"
        "       %(prog)s report DIRECTORY [DIRECTORY ...]\n       %(prog)s scaling DIRECTORY\n"
        "       %(prog)s compare DIRECTORY [DIRECTORY ...] [--output-directory=DIRECTORY]\n"
        "       %(prog)s generate MODEL_OR_RUN [TEXT]\n"
        "       %(prog)s qualify [--output=FILE]",
        description=f"Reinforcement Pre-Training in JAX.\n\ncommands:\n{commands}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("command", nargs="?", default="train", help=argparse.SUPPRESS)
    parser.add_argument("directories", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument(
        "--config", help=f"a preset ({', '.join(list_presets())}), a config file, or a run's config.json"
    )
    parser.add_argument("--workdir", metavar="DIRECTORY", help="the run directory (default: runs/<config name>)")
    for name, (command, value_type, meaning) in COMMAND_FLAGS.items():
        parser.add_argument(
            f"--{name.replace('_', '-')}", type=value_type, metavar="VALUE", help=f"{command}: {meaning}"
        )
    config_flags = parser.add_argument_group("config options")
    for key, option in OPTIONS.items():
        config_flags.add_argument(f"--config.{key}", metavar="VALUE", help=option.meaning)
    return parser


def _run_command(argv: Sequence[str] | None) -> None:
    flags, unknown = _build_parser().parse_known_intermixed_args(argv)
    if unknown:
        flag = unknown[0].partition("=")[0]
        known_flags = [f"--{name.replace('_', '-') if name in COMMAND_FLAGS else name}" for name in vars(flags)]
        raise UserError(f"There is no flag {flag}.{suggest_name(flag, known_flags)}")
    if flags.command not in COMMANDS:
        raise UserError(f"There is no command {flags.command!r}. The commands are {', '.join(COMMANDS)}.")
    for name, (command, _, _) in COMMAND_FLAGS.items():
        if getattr(flags, name) is not None and flags.command not in command.split(" or "):
            raise UserError(f"--{name.replace('_', '-')} applies only to {command}.")
    if flags.command in ("report", "scaling", "compare"):
        _run_on_directories(flags)
    elif flags.command == "generate":
        _run_generate(flags)
    elif flags.directories:
        raise UserError(
            f"{flags.command} does not take {flags.directories[0]!r}. A run directory is given as --workdir=DIRECTORY."
        )
    elif flags.command == "qualify":
        _run_qualify(flags)
    elif not flags.config:
        raise UserError(f"--config is missing. Give a preset ({', '.join(list_presets())}) or a config file.")
    else:
        _run_with_config(flags)


def _get_workdir(flags: argparse.Namespace) -> str:
    if flags.workdir:
        return flags.workdir
    if Path(flags.config).name == "config.json":
        return flags.config.removesuffix("config.json") or "."
    return f"runs/{Path(flags.config).stem}"


def _run_on_directories(flags: argparse.Namespace) -> None:
    has_workdir = flags.workdir or (flags.config and not flags.directories)
    directories = [_get_workdir(flags), *flags.directories] if has_workdir else flags.directories
    if not directories or (flags.command == "scaling" and len(directories) > 1):
        raise UserError(f"Give {flags.command} a run directory, as in: {flags.command} runs/quickstart")
    if flags.command == "report":
        rpt_jax.report(directories, flags.output)
    elif flags.command == "compare":
        rpt_jax.compare(directories, flags.output_directory or "comparison")
    else:
        rpt_jax.scaling(*directories)


def _run_qualify(flags: argparse.Namespace) -> None:
    options = {"output": "output", "config.model.dtype": "dtype", "config.model.attention": "attention"}
    values = {name: value for name, value in vars(flags).items() if value and name != "command"}
    if unused := values.keys() - options.keys():
        raise UserError(f"qualify does not take --{min(unused)}, only --{', --'.join(options)}.")
    report = rpt_jax.qualify(**{options[name]: value for name, value in values.items()})
    if failed := [name for name, result in report["parts"].items() if not result["passed"]]:
        raise UserError(f"These parts failed: {', '.join(failed)}. Please attach the JSON file to a bug report.")


def _run_generate(flags: argparse.Namespace) -> None:
    """The model is `--workdir`, `--config.model.name`, that of `--config` or its run, or else the first argument."""
    config = rpt_jax.load_config(flags.config) if flags.config else rpt_jax.default_config()
    flag_keys, texts = _apply_flags(flags, config), list(flags.directories)
    if not flags.config and "task.protocol" not in flag_keys:
        config.task.protocol = "thought_prefix"  # The options are validated as those of a run with this protocol.
    has_run = flags.config and "model.name" not in flag_keys and as_path(f"{_get_workdir(flags)}/config.json").exists()
    name = _get_workdir(flags) if flags.workdir or has_run else config.model.name or (texts and texts.pop(0))
    if not name or len(texts) > 1:
        raise UserError('Give generate a run or model and one quoted text, as in: generate runs/quickstart "It was"')
    config.model.name = name
    try:  # `echo` and editors end a text with a line break, which would become the last token of the context.
        text = (
            texts[0]
            if texts
            else re.sub(r"\r\n?", "\n", sys.stdin.buffer.read().decode("utf-8-sig")).removesuffix("\n")
        )
    except UnicodeDecodeError as error:
        raise UserError(f"Standard input is not UTF-8 text: {error}.") from None
    from rpt_jax.commands.generate import generate  # It imports JAX.

    generate(name, text, config, flag_keys, has_config=bool(flags.config))


def _apply_flags(flags: argparse.Namespace, config: ConfigDict) -> list[str]:
    """Returns the keys that have a flag."""
    keys = [key for key in OPTIONS if getattr(flags, f"config.{key}") is not None]
    for key in keys:
        apply_flag(config, key, getattr(flags, f"config.{key}"))
    return keys


def _get_sweep_index(flags: argparse.Namespace) -> int | None:
    array_index = os.environ.get("SLURM_ARRAY_TASK_ID")
    return int(array_index) if flags.index is None and array_index else flags.index


def _run_with_config(flags: argparse.Namespace) -> None:
    config, workdir = rpt_jax.load_config(flags.config), _get_workdir(flags)
    _apply_flags(flags, config)
    if flags.command == "sweep":  # Both report an invalid option before JAX is imported.
        expand_sweep(config)
    else:
        freeze_config(config.to_dict())
    match flags.command:
        case "train":
            rpt_jax.train(config, workdir)
        case "sweep":
            rpt_jax.sweep(config, workdir, _get_sweep_index(flags))
        case "score":
            rpt_jax.score(config)
        case "eval":
            rpt_jax.evaluate(config, workdir, flags.step)
        case "export":
            rpt_jax.export(config, workdir, flags.step)
        case "plan":
            assumptions = flags.prompt_tokens, flags.response_tokens, flags.mixed_groups, flags.response_sigma
            rpt_jax.plan(config, flags.hardware or "", *assumptions, flags.corpus_tokens)
        case "price":
            rpt_jax.price(config, workdir)
        case "templates":
            rpt_jax.templates(config, workdir)
        case "patterns":
            rpt_jax.patterns(config, workdir, flags.responses)
        case "zeroshot":
            rpt_jax.zeroshot(config, workdir)
        case "check":
            rpt_jax.check(config)


def main(argv: Sequence[str] | None = None) -> int:
    # When a write fails, Orbax raises once, but also logs the same traceback for every array.
    for name in ("absl", "asyncio"):
        logging.getLogger(name).addFilter(lambda record: not record.exc_info)
    try:
        _run_command(argv)
    except (UserError, OSError) as error:
        print(f"Error: {escape_control_characters(str(error))}", file=sys.stderr)
        return 1
    except Interrupted as stop:
        print(stop, file=sys.stderr)
        return 128 + stop.signal
    except PeerLost as error:
        print(f"Error: {error}", file=sys.stderr, flush=True)
        os._exit(os.EX_TEMPFAIL)  # A normal exit would wait for the lost host.
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
