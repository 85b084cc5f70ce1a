"""`rankguard controller`: runs a job's controller without a launcher or workers."""

import argparse
import asyncio
import contextlib
import os
import sys
from collections.abc import Callable

from rankguard.errors import UsageError
from rankguard.launcher.config import values
from rankguard.launcher.config.checks.metrics import resolve_metrics
from rankguard.launcher.config.flags import SECTIONS
from rankguard.launcher.config.sources.controller_variables import controller_from
from rankguard.launcher.config.sources.settings import Settings, ValueSource, read_setting
from rankguard.launcher.logs.job_log import printable
from rankguard.launcher.system.network import own_address
from rankguard.proto import control_pb2 as pb
from rankguard.proto.addresses import endpoint_of
from rankguard.proto.security.keys import derive_keys
from rankguard.proto.security.tls import Tls
from rankguard.proto.security.token import load_token


def add_command(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser(
        "controller",
        help="run a job's controller apart from its workers",
        description="Serves one job, and exits with its code. Started again, it learns the job from the hosts.",
    )
    parser.add_argument("address", nargs="?", help="HOST:PORT to listen on (default: MS_TFT_IP and MS_TFT_PORT)")
    for name, text in (("cert", "a certificate in PEM, to use in place of the token's"), ("key", "its key")):
        variable = f"RANKGUARD_TLS_{name.upper()}"
        parser.add_argument(
            f"--tls_{name}",
            f"--tls-{name}",
            metavar="FILE",
            type=values.path,
            default=os.environ.get(variable),
            help=f"{text} (default: {variable})",
        )
    for flag in SECTIONS["Monitoring"]:
        spellings = (f"--{flag.name}", f"--{flag.name.replace('_', '-')}")
        default = f"{flag.variable}, else {flag.default or flag.otherwise}"
        parser.add_argument(*spellings, metavar=flag.metavar, help=f"{flag.help} (default: {default})")


def run(args: argparse.Namespace) -> int:
    try:
        host, port = values.endpoint(args.address or "") or controller_from(os.environ) or ("", 0)
    except ValueError as problem:
        raise UsageError(f"{args.address} {problem}") from None
    if not port:
        raise UsageError("name HOST:PORT to listen on, or set MS_TFT_IP and MS_TFT_PORT")
    if not (address := own_address(host)):
        raise UsageError(f"{host} is not an address of this host")
    tls = Tls.checked(args.tls_cert, args.tls_key, None)
    tls.check_can_serve()
    return asyncio.run(_serve(endpoint_of(address, port), tls, _metrics_endpoint(args)))


def _metrics_endpoint(args: argparse.Namespace) -> tuple[str, int] | None:
    flags = SECTIONS["Monitoring"]
    texts = {flag: text for flag in flags if (text := getattr(args, flag.name)) is not None}
    typed = {flag.name: read_setting(flag, text, ValueSource.FLAG) for flag, text in texts.items()}
    return resolve_metrics(Settings(typed, {flag.variable: os.environ.get(flag.variable, "") for flag in flags}, {}))


async def _serve(endpoint: str, tls: Tls, metrics: tuple[str, int] | None) -> int:
    from rankguard.supervisor.service.server import Controller  # gRPC is slow to load

    end = pb.End()

    def print_order(order: pb.Order) -> None:
        end.MergeFrom(order.end)
        if order.notice.sentence:
            _print(f"rankguard: {order.notice.sentence}")
        for line in order.end.verdict:
            _print(line)

    token = load_token()
    keys = derive_keys(token)
    controller = Controller(tls.accepted_keys(keys, token), print_order)
    try:
        await controller.listen(endpoint, tls.server_credentials(keys))
    except RuntimeError:
        raise UsageError(f"cannot listen on {endpoint}: the port is taken, or needs privileges") from None
    try:
        if metrics:
            controller.serve_metrics(*metrics)
        _print(f"rankguard: the controller listens on {endpoint}")
        await controller.run()
    finally:
        await controller.close()
    return end.exit_code


def _print(line: str) -> None:
    with contextlib.suppress(OSError):  # the job matters more than its console
        print(printable(line), file=sys.stderr, flush=True)
