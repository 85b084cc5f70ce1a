"""Reads `[options] TASK [its arguments]`.

Not argparse: it takes a task's argument such as `--n` for a prefix of our flags, and drops a task's `--`.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from rankguard.errors import UsageError
from rankguard.launcher.config.flags import BOTH, FLAGS, Flag, canonical, suggestion
from rankguard.launcher.config.sources.settings import Setting, ValueSource, read_setting

_BY_SHORT_NAME = {flag.short: flag for flag in FLAGS.values() if flag.short}


@dataclass
class CommandLine:
    typed: dict[str, Setting] = field(default_factory=dict)
    as_typed: list[tuple[str, str]] = field(default_factory=list)  # each flag's name and text, to hand them on
    task: list[str] = field(default_factory=list)
    wants_help: bool = False


def parse(arguments: Sequence[str], command: str = "run", own: Sequence[Flag] = ()) -> CommandLine:
    """`own` are a command's further flags, which have no short forms."""
    line = CommandLine()
    words = deque(arguments)
    while words and words[0].startswith("-") and (word := words.popleft()) != "--":
        if word in ("-h", "--help"):
            return CommandLine(wants_help=True)
        flag, text = _split(word, {flag.name: flag for flag in own})
        if text is None and flag.metavar:
            if not words or words[0].startswith("--"):
                raise UsageError(f"--{flag.name} needs a value: --{flag.name}={flag.metavar}")
            text = words.popleft()
        if text is None:
            text = "True"
        line.as_typed.append((flag.name, text))
        setting = read_setting(flag, text, ValueSource.FLAG)
        if flag.repeats and flag.name in line.typed:
            setting = replace(setting, value=line.typed[flag.name].value + setting.value)
        line.typed[flag.name] = setting
    if not words:
        raise UsageError(f"no {'config' if command == 'train' else 'task'} is named (see `rankguard {command} --help`)")
    line.task = list(words)
    return line


def _split(word: str, own: Mapping[str, Flag]) -> tuple[Flag, str | None]:
    """The flag, and the value if the same word holds it."""
    spelling, equals, text = word.partition("=")
    if word.startswith("--"):
        return own.get(canonical(spelling)) or _named(spelling), text if equals else None
    flag = _BY_SHORT_NAME.get(word[1:2])
    if flag is None or word[2:3].isalpha():
        raise UsageError(f"unknown option {spelling}; {suggestion(canonical(spelling), '--')}")
    return flag, word[2:].removeprefix("=") or None


def _named(spelling: str) -> Flag:
    """A prefix works if it names one flag here, or did in the launcher that the command was written for."""
    name = canonical(spelling)
    if name in FLAGS:
        return FLAGS[name]
    candidates = [flag for flag in FLAGS.values() if name and flag.name.startswith(name)]
    if not candidates:
        raise UsageError(f"unknown option {spelling}; {suggestion(name, '--')}")
    views = [candidates, *([flag for flag in candidates if origin in flag.origins] for origin in BOTH)]
    meant = {view[0] for view in views if len(view) == 1}
    if len(meant) != 1:
        raise UsageError(f"{spelling} is ambiguous: {', '.join(f'--{flag.name}' for flag in candidates)}")
    return meant.pop()
