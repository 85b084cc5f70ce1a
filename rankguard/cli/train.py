"""`rankguard train`: checks the config in a child process, and builds the `run` command line for the trainer."""

import argparse
import difflib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from typing import Any

from rankguard.cli.parser import Parser
from rankguard.common.paths import refuse_url
from rankguard.errors import UsageError
from rankguard.launcher.config.flags import FLAGS, canonical
from rankguard.launcher.config.options import ScriptScan
from rankguard.launcher.config.resolve import resolve
from rankguard.launcher.config.sources import command_line
from rankguard.launcher.config.sources.command_line import CommandLine
from rankguard.launcher.system.linux import die_with_parent
from rankguard.state.disk.folder import Folder

_TRAINER = "rankguard.trainer"
_LIBRARIES = {"torch": ("torch", f"{_TRAINER}.torch_backend"), "jax": ("jax", "optax", f"{_TRAINER}.jax_backend")}
_SINGLE_RANK_ENVIRONMENT = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
_RUN_ONLY_FLAGS = ("module", "no_python", "run_path")
# fmt: off
_OPTIONS = (  # name, short flag, metavar, help
    ("restart", "-r", "CHECKPOINT", "Go on from its step, with its optimizer."),
    ("init_model", "-i", "CHECKPOINT", "Start at step 0 with all its weights."),
    ("finetune", "-t", "CHECKPOINT", "Start at step 0 with those of its weights that the rules choose."),
    ("model_branch", "", "NAME", "The branch to fine-tune from, or RANDOM for a new head."),
    ("use_pretrain_script", "", "", "Take the model's args from the checkpoint."),
    ("output", "-o", "FILE", "Where the effective config is written. Default: out.json."),
    ("skip_neighbor_stat", "", "", "Skip the data pre-pass."),
)
# fmt: on


class ConfigCheckError(Exception):
    """The user's code has ended the check, and has said why."""


def prepare(words: Sequence[str]) -> tuple[CommandLine, ScriptScan]:
    options, others = _parser().parse_known_args(words)
    if options.__dict__.pop("init_frz_model") is not None:
        raise UsageError("--init-frz-model is not supported; --init-model and --finetune start from a checkpoint")
    line = _launcher_flags(others)
    refuse_url(line.task[0], f"the config {line.task[0]}")
    for name, _, metavar, _ in _OPTIONS:
        if metavar in ("CHECKPOINT", "FILE") and (path := getattr(options, name)):
            refuse_url(path, f"--{name.replace('_', '-')}={path}")
    arguments = [line.task[0], json.dumps({name: value for name, value in vars(options).items() if value is not None})]
    line.task = [sys.executable, "-m", _TRAINER]
    protection = resolve(line, os.environ, ScriptScan(names_the_api=True)).protection
    resumes = protection.resume_from or (protection.named_folder and Folder(protection.named_folder).checkpoints())
    answer = _check_config("resume" if resumes else "start", arguments)
    if "error" in answer:
        raise UsageError(answer["error"])
    columns = shutil.get_terminal_size().columns if sys.stdout and sys.stdout.isatty() else 0
    line.task += ["work", *arguments, answer["backend"], str(columns)]
    return line, ScriptScan(names_the_api=True, frameworks=(*_LIBRARIES.get(answer["framework"], ()), _TRAINER))


def _parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="rankguard train",
        usage="rankguard train [options] CONFIG",
        description="Trains the model that CONFIG describes, in YAML or JSON, and recovers from its faults.",
        epilog="It also takes the options of `rankguard run`, such as --worker_num=4, by their long names.",
        allow_abbrev=False,
    )
    for name, short, metavar, help_text in _OPTIONS:
        settings: dict[str, Any] = {"metavar": metavar} if metavar else {"action": "store_true"}
        parser.add_argument(*filter(None, [short, f"--{name.replace('_', '-')}"]), help=help_text, **settings)
        if "_" in name:
            parser.add_argument(f"--{name}", help=argparse.SUPPRESS, **settings)
    parser.add_argument("-f", "--init-frz-model", "--init_frz_model", help=argparse.SUPPRESS)
    return parser


def _launcher_flags(words: list[str]) -> CommandLine:
    """The options of `rankguard run`, which may stand before the config or after it."""
    own_names = [name for name, *_ in _OPTIONS]
    for name in (canonical(word.partition("=")[0]) for word in words if word.startswith("--")):
        close = difflib.get_close_matches(name[:60], [*own_names, *FLAGS], n=1)
        if close and close[0] in own_names and not any(flag.startswith(name) for flag in FLAGS):
            raise UsageError(f"unknown option --{name}; did you mean --{close[0].replace('_', '-')}?")
    file, *after = command_line.parse(words, "train").task
    line = command_line.parse([*words[: -len(after) - 1], *after, file], "train")
    if len(line.task) > 1:
        raise UsageError(f"rankguard train takes one config file, not both {file} and {line.task[0]}")
    if flags := [name for name in _RUN_ONLY_FLAGS if name in line.typed]:
        raise UsageError(f"--{flags[0]} is an option of `rankguard run` alone")
    return line


def _check_config(action: str, arguments: list[str]) -> Any:
    """In a child process, since it imports the user's modules, and the launcher must import no framework."""
    with tempfile.TemporaryFile() as answer:
        code = subprocess.call(
            [sys.executable, "-m", _TRAINER, action, *arguments, str(answer.fileno())],
            pass_fds=[answer.fileno()],
            env=os.environ | _SINGLE_RANK_ENVIRONMENT,
            stdin=subprocess.DEVNULL,
            preexec_fn=die_with_parent,
        )
        answer.seek(0)
        if text := answer.read():
            return json.loads(text)
    cause = f"signal {-code}" if code < 0 else f"exit code {code}"
    raise ConfigCheckError(f"{arguments[0]}: checking its factories ended with {cause}, so no worker was started")
