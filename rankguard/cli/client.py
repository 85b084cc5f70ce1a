"""Finds a job's controller from a command's arguments, and calls it. `status` and the operator's commands use it."""

import argparse
import contextlib
import os
from pathlib import Path
from typing import Any

from rankguard.common.paths import refuse_url
from rankguard.errors import UsageError
from rankguard.launcher.config import values
from rankguard.launcher.controller.address_file import running_jobs
from rankguard.proto import control_pb2 as pb
from rankguard.proto.security.keys import derive_keys
from rankguard.proto.security.tls import Mismatch, Tls, find_mismatch
from rankguard.proto.security.token import HOW_TO_SHARE, authorization, load_token


class NoAnswerError(Exception):
    """The controller could not be reached, or has refused the call."""


class CallTimeoutError(NoAnswerError):
    """The controller has not answered in time."""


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


def _job_name(args: argparse.Namespace) -> str:
    return str(args.job or args.log_dir or "rankguard_logs")


def log_folder(args: argparse.Namespace) -> Path | None:
    """None if the arguments name no folder."""
    refuse_url(_job_name(args), f"--log_dir={args.log_dir}" if args.log_dir else f"the log folder {args.job}")
    folder = os.path.expanduser(_job_name(args))  # noqa: PTH111 (Path's raises for an unknown user)
    return Path(folder) if os.path.isdir(folder) else None  # noqa: PTH112 (and for a name that is too long)


def call(args: argparse.Namespace, method: str, request: pb.Command | pb.Question, seconds: float) -> Any:
    """The answer of the controller that the arguments name."""
    import grpc  # slow to load, and --help has no use for it

    from rankguard.proto.control_pb2_grpc import ControllerStub

    endpoint, authority = _find_controller(_job_name(args), log_folder(args))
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
            raise CallTimeoutError(f"the controller at {endpoint} has not answered in {seconds:g} s") from None
        mismatch = find_mismatch(host, int(port), keys) if error.code() is grpc.StatusCode.UNAVAILABLE else None
        if error.code() is grpc.StatusCode.UNAUTHENTICATED or mismatch is Mismatch.ANOTHER_TOKEN:
            raise NoAnswerError(f"the job has another token; {HOW_TO_SHARE}") from None
        if mismatch is Mismatch.OWN_CERTIFICATE:
            why = f"is not for {host}, in date, and signed by {tls.authority}" if tls.authority else "needs --tls_ca"
            raise NoAnswerError(f"what listens at {endpoint} has a certificate of its own, which {why}") from None
        problems = {
            grpc.StatusCode.RESOURCE_EXHAUSTED: error.details(),
            grpc.StatusCode.UNIMPLEMENTED: f"what listens at {endpoint} is an older rankguard, or none",
        }
        how = f" with a certificate signed by {tls.authority}" if tls.authority else ""
        raise NoAnswerError(problems.get(error.code(), f"no job answers at {endpoint}{how}")) from None


def _find_controller(job: str, folder: Path | None) -> tuple[str, Path | None]:
    """Its endpoint, and the certificate authority that the job uses if it has its own."""
    if not folder:
        with contextlib.suppress(ValueError):
            host, port = values.endpoint(job) or ("", 0)
            if port:
                return f"{host}:{port}", None
        raise UsageError(f"{job} is neither a job's log folder nor HOST:PORT")
    endpoints = running_jobs(folder)
    if len(endpoints) > 1:
        raise UsageError(f"several jobs log to {folder}; name one by its address: {', '.join(endpoints)}")
    if not endpoints:
        raise NoAnswerError(f"no running job logs to {folder}")
    return endpoints.popitem()
