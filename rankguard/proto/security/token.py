"""The secret that a job's hosts and its operator share. It is never sent: keys.py derives keys from it."""

import contextlib
import os
import secrets
import tempfile
from pathlib import Path

from rankguard.errors import UsageError

TOKEN_VARIABLE = "RANKGUARD_TOKEN"
SHORT_TOKEN = 20  # characters; one with fewer is likely to be a password that can be guessed
HOW_TO_SHARE = f"set {TOKEN_VARIABLE} to the same secret on all hosts, or copy ~/.rankguard/token from the controller's"


def load_token() -> str:
    """RANKGUARD_TOKEN, else the user's token file, which is made on first use."""
    origin = TOKEN_VARIABLE
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not token:
        path = Path.home() / ".rankguard" / "token"
        origin = str(path)
        try:
            if not path.exists():
                _create(path)
            token = path.read_text(encoding="utf-8-sig", errors="replace").strip()
        except OSError as error:
            raise UsageError(f"cannot keep a token in {path}: {error.strerror}; set {TOKEN_VARIABLE}") from None
    if not (token and token.isascii() and token.isprintable()):
        raise UsageError(f"the token in {origin} must be one line of printable ASCII")
    return token


def authorization(key: str) -> tuple[str, str]:
    """The gRPC metadata entry that opens a call."""
    return "authorization", f"Bearer {key}"


def _create(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Linked into place, so that jobs that start together all read one whole token. The mode is 0600.
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, contextlib.suppress(FileExistsError):
        print(secrets.token_urlsafe(32), file=draft, flush=True)
        os.link(draft.name, path)
