"""The parser of the subcommands, which raises UsageError where argparse would exit."""

import argparse
from collections.abc import Callable
from typing import Any, NoReturn

from rankguard.errors import UsageError


class Parser(argparse.ArgumentParser):
    def add_argument(self, *names: str, **settings: Any) -> argparse.Action:
        if parse := settings.get("type"):
            settings["type"] = _keeping_its_message(parse)
        return super().add_argument(*names, **settings)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")


def _keeping_its_message(parse: Callable[[str], object]) -> Callable[[str], object]:
    """argparse would replace the message of a ValueError by "invalid value"."""

    def parse_argument(text: str) -> object:
        try:
            return parse(text)
        except ValueError as problem:
            raise argparse.ArgumentTypeError(f"{text!r} {problem}") from None

    return parse_argument
