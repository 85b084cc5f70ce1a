"""The parser of the subcommands, whose complaints read like every other wrong usage."""

import argparse
from typing import NoReturn

from rankguard.errors import UsageError


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")
