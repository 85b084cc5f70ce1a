"""The table of options as --help, and as the manual's page: `python -m rankguard.launcher.config.help_page`."""

import re
import shutil
import textwrap

from rankguard.launcher.config.flags import SECTIONS, Flag

_USAGE = """\
usage: rankguard run [options] TASK [its arguments]

Runs TASK on several ranks, and recovers from their faults. TASK is a Python script, `python ...`, `pytest ...`, a shell
script or any program. The options are msrun's and torchrun's, with `_` or `-`. A flag beats its variable, which
beats --config. RANKGUARD_MODES or MS_ENABLE_TFT names the fault modes, as in '{ARF:1,UCE:1}'; unset, all are on.

A DURATION is seconds, or has units, as in 30s, 10m or 1h30m. A count may end in k, as in 10k. A path cannot be a URL.
"""
_PAGE = """\
# Options

<!-- Written by `make docs` from rankguard/launcher/config/flags.py. -->

These are the options of `rankguard run`. [Running a job](running.md) says how they are spelt and combined.
TRE (training result error) is one of the fault modes, which [the glossary](glossary.md) spells out.

| A value that is | Is written as |
|---|---|
| A duration | `500ms`, `30s`, `10m`, `1h30m` or `2d`. A bare number is seconds. |
| A count, or a step | `500`, `10k` or `2.5k`. There is no suffix for millions, and `1M` is refused. |
| A period | A count of steps, or a duration with its unit: `10k` is 10,000 steps, and `10m` is ten minutes. |
| A signal | Its name, in any case, with or without `SIG`: `SIGUSR1`, `sigusr1` or `USR1`. |
| A file or a folder | A path. A URL such as `s3://bucket/run` is refused; mount the storage, and give its path. |
"""
_INDENT = " " * 6


def help_text() -> str:
    width = min(shutil.get_terminal_size().columns, 120) - 2
    lines = [textwrap.fill(paragraph, width) + "\n" for paragraph in _USAGE.split("\n\n")]
    for title, flags in SECTIONS.items():
        lines.append(f"{title}:")
        for flag in flags:
            dashed = f", --{flag.name.replace('_', '-')}" if "torchrun" in flag.origins and "_" in flag.name else ""
            default = f" Default: {_default(flag)}." if _default(flag) else ""
            variables = f" [{', '.join(flag.variables)}]" if flag.variables else ""
            lines.append(f"  {_spelling(flag)}{dashed} {flag.metavar}".rstrip())
            text = flag.help + default + variables
            lines += textwrap.wrap(text, width, initial_indent=_INDENT, subsequent_indent=_INDENT)
        lines.append("")
    return "\n".join(lines)


def page() -> str:
    lines = [_PAGE]
    for title, flags in SECTIONS.items():
        lines += [f"## {title}\n", "| Option | From | Default | Variable | Meaning |", "|---|---|---|---|---|"]
        for flag in flags:
            cells = [
                f"`{_spelling(flag)} {flag.metavar}".rstrip() + "`",
                ", ".join(flag.origins) or "rankguard",
                f"`{flag.default}`" if flag.default else _with_code(flag.otherwise),
                ", ".join(f"`{variable}`" for variable in flag.variables),
                _with_code(flag.help),
            ]
            lines.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
        lines.append("")
    return "\n".join(lines)


def _spelling(flag: Flag) -> str:
    return f"-{flag.short}, --{flag.name}" if flag.short else f"--{flag.name}"


def _default(flag: Flag) -> str:
    return flag.default or flag.otherwise


def _with_code(text: str) -> str:
    return re.sub(r"--\w+|\{\w+\}|\b\w+_\w+(?:\.log|=0)?", r"`\g<0>`", text)


if __name__ == "__main__":
    print(page(), end="")
