"""`rankguard pause`, `resume`, `save` and `stop`."""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path

from rankguard.errors import UsageError
from rankguard.launcher.address import running_jobs
from rankguard.launcher.options import values
from rankguard.launcher.output.journal import printable
from rankguard.proto import control_pb2 as pb
from rankguard.proto.tls import Tls
from rankguard.proto.token import HOW_TO_SHARE, authorization, load_token

_COMMANDS = {
    "pause": "hold a job at the end of its current step",
    "resume": "let a paused job go on",
    "save": "write a checkpoint of a job's current step",
    "stop": "save a job's current step, and end it with exit code 75",
}


def add_commands(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    for verb, text in _COMMANDS.items():
        parser = add_parser(verb, help=text, description=f"{text.capitalize()}. Returns once that is done.")
        where = parser.add_mutually_exclusive_group()
        where.add_argument(
            "job", nargs="?", help="its log folder, or its controller's HOST:PORT (default: rankguard_logs)"
        )
        where.add_argument("--log_dir", "--log-dir", metavar="DIR", help="its log folder")
        parser.add_argument("--timeout", type=values.duration, default=3600.0, help="how long to wait (default: 1h)")
        parser.add_argument(
            "--tls_ca",
            "--tls-ca",
            metavar="FILE",
            type=values.path,
            default=os.environ.get("RANKGUARD_TLS_CA"),
            help="who signed the controller's certificate (default: RANKGUARD_TLS_CA, or what the job uses)",
        )


def run(args: argparse.Namespace) -> int:
    import grpc  # slow to load, and --help has no use for it

    from rankguard.proto.control_pb2_grpc import ControllerStub

    try:
        endpoint, authority = _find(args.job or args.log_dir or "rankguard_logs")
        tls = Tls.checked(None, None, args.tls_ca or authority)
        with tls.channel(endpoint, endpoint.rpartition(":")[0].strip("[]")) as channel:
            call, metadata = ControllerStub(channel).Operate, [authorization(load_token())]
            answer = call(pb.Command(verb=args.command), metadata=metadata, timeout=args.timeout)
    except LookupError as error:
        answer = pb.Answer(text=printable(str(error)))
    except grpc.RpcError as error:
        problems = {
            grpc.StatusCode.UNAUTHENTICATED: f"the job has another token; {HOW_TO_SHARE}",
            grpc.StatusCode.RESOURCE_EXHAUSTED: error.details(),
            grpc.StatusCode.DEADLINE_EXCEEDED: f"not done after {args.timeout:g} s; the request still stands",
        }
        how = "over TLS" if tls.authority else "without TLS; a job that uses it needs --tls_ca"
        answer = pb.Answer(text=problems.get(error.code(), f"no job answers at {endpoint} {how}"))
    if answer.ok:
        print(printable(answer.text))
    else:
        print(f"rankguard: error: {printable(answer.text)}", file=sys.stderr)
    return 0 if answer.ok else 1


def _find(job: str) -> tuple[str, Path | None]:
    if not (folder := Path(job).expanduser()).is_dir():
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
        raise LookupError(f"no running job logs to {folder}")
    return endpoints.popitem()
