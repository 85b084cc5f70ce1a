"""`rankguard pause`, `resume`, `save` and `stop`."""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rankguard.common.paths import refuse_url
from rankguard.errors import UsageError
from rankguard.launcher.config import values
from rankguard.launcher.controller.address_file import running_jobs
from rankguard.launcher.logs.job_log import printable
from rankguard.proto import control_pb2 as pb
from rankguard.proto.security.keys import derive_keys
from rankguard.proto.security.tls import Mismatch, Tls, find_mismatch
from rankguard.proto.security.token import HOW_TO_SHARE, authorization, load_token

_COMMANDS = {
    "pause": "hold a job at the end of its current step",
    "resume": "let a paused job go on",
    "save": "write a checkpoint of a job's current step",
    "stop": "save a job's current step, and end it with exit code 75",
}


class NoAnswer(Exception):
    pass


class TooSlow(NoAnswer):
    pass


def add_commands(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    for verb, text in _COMMANDS.items():
        parser = add_parser(verb, help=text, description=f"{text.capitalize()}. Returns once that is done.")
        add_job_arguments(parser, timeout="1h")


def add_job_arguments(parser: argparse.ArgumentParser, timeout: str) -> None:
    where = parser.add_mutually_exclusive_group()
    where.add_argument("job", nargs="?", help="its log folder, or its controller's HOST:PORT (default: rankguard_logs)")
    where.add_argument("--log_dir", "--log-dir", metavar="DIR", help="its log folder")
    parser.add_argument(
        "--timeout", type=values.duration, default=timeout, help=f"how long to wait (default: {timeout})"
    )
    parser.add_argument(
        "--tls_ca",
        "--tls-ca",
        metavar="FILE",
        type=values.path,
        default=os.environ.get("RANKGUARD_TLS_CA"),
        help="who signed the controller's --tls_cert, if it has one (default: RANKGUARD_TLS_CA, or what the job uses)",
    )


def run(args: argparse.Namespace) -> int:
    try:
        answer = call(args, "Operate", pb.Command(verb=args.command), args.timeout)
    except TooSlow:
        answer = pb.Answer(text=f"not done after {args.timeout:g} s; the request still stands")
    except NoAnswer as problem:
        answer = pb.Answer(text=printable(str(problem)))
    if answer.ok:
        print(printable(answer.text))
    else:
        print(f"rankguard: error: {printable(answer.text)}", file=sys.stderr)
    return 0 if answer.ok else 1


def job_named(args: argparse.Namespace) -> str:
    return str(args.job or args.log_dir or "rankguard_logs")


def log_folder(args: argparse.Namespace) -> Path | None:
    """None if the job is named in another way."""
    refuse_url(job_named(args), f"--log_dir={args.log_dir}" if args.log_dir else f"the log folder {args.job}")
    folder = os.path.expanduser(job_named(args))  # noqa: PTH111 (Path's raises for an unknown user)
    return Path(folder) if os.path.isdir(folder) else None  # noqa: PTH112 (and for a name that is too long)


def call(args: argparse.Namespace, method: str, request: pb.Command | pb.Question, seconds: float) -> Any:
    """The answer of the controller that the arguments name."""
    import grpc  # slow to load, and --help has no use for it

    from rankguard.proto.control_pb2_grpc import ControllerStub

    endpoint, authority = _find(job_named(args), log_folder(args))
    tls = Tls.checked(None, None, args.tls_ca or authority)
    keys = derive_keys(load_token())
    host, _, port = endpoint.rpartition(":")
    host = host.strip("[]")
    try:
        with tls.channel(endpoint, host, keys) as channel:
            metadata = [authorization(keys.call_key)]
            return getattr(ControllerStub(channel), method)(request, metadata=metadata, timeout=seconds)
    except grpc.RpcError as error:
        if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
            raise TooSlow(f"the controller at {endpoint} has not answered in {seconds:g} s") from None
        mismatch = find_mismatch(host, int(port), keys) if error.code() is grpc.StatusCode.UNAVAILABLE else None
        if error.code() is grpc.StatusCode.UNAUTHENTICATED or mismatch is Mismatch.ANOTHER_TOKEN:
            raise NoAnswer(f"the job has another token; {HOW_TO_SHARE}") from None
        if mismatch is Mismatch.OWN_CERTIFICATE:
            why = f"is not for {host}, in date, and signed by {tls.authority}" if tls.authority else "needs --tls_ca"
            raise NoAnswer(f"what listens at {endpoint} has a certificate of its own, which {why}") from None
        problems = {
            grpc.StatusCode.RESOURCE_EXHAUSTED: error.details(),
            grpc.StatusCode.UNIMPLEMENTED: f"what listens at {endpoint} is an older rankguard, or none",
        }
        how = f" with a certificate signed by {tls.authority}" if tls.authority else ""
        raise NoAnswer(problems.get(error.code(), f"no job answers at {endpoint}{how}")) from None


def _find(job: str, folder: Path | None) -> tuple[str, Path | None]:
    if not folder:
        try:
            host, port = values.endpoint(job) or ("", 0)
        except ValueError:
            host, port = "", 0
        if not port:
            raise UsageError(f"{job} is neither a job's log folder nor HOST:PORT")
        return f"{host}:{port}", None
    endpoints = running_jobs(folder)
    if len(endpoints) > 1:
        raise UsageError(f"several jobs log to {folder}; name one by its address: {', '.join(endpoints)}")
    if not endpoints:
        raise NoAnswer(f"no running job logs to {folder}")
    return endpoints.popitem()
