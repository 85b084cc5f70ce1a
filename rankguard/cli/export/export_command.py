"""The `export` subcommand: its options, the checkpoint that it reads, and the format that it writes."""

import argparse
import contextlib
import importlib.util
import resource
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from rankguard.cli.export import to_safetensors
from rankguard.cli.export.item import Item, open_item
from rankguard.cli.export.output import check_output, drafting
from rankguard.cli.parser import Parser
from rankguard.common.paths import refuse_url
from rankguard.common.quantities import parse_size
from rankguard.errors import CheckpointError, UsageError
from rankguard.launcher.logs.job_log import printable
from rankguard.proto.constants import SIGNALLED
from rankguard.state.disk.folder import open_named
from rankguard.state.disk.manifest import Damaged
from rankguard.state.disk.reading import StoredCheckpoint
from rankguard.state.format.reader import SavedState


def run(words: Sequence[str]) -> int:
    args = _parser().parse_args(words)
    refuse_url(args.checkpoint, f"the checkpoint {args.checkpoint}")
    refuse_url(args.out, f"the output {args.out}")
    out = Path(args.out).expanduser()
    is_file = args.format == "safetensors" and out.suffix == ".safetensors"
    if args.format == "dcp" and not importlib.util.find_spec("torch"):
        raise UsageError("--format=dcp needs PyTorch; install rankguard with its [torch] extra")
    with contextlib.ExitStack() as stack:
        _allow_many_open_files()
        previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(SIGNALLED + number))  # removes the draft
        stack.callback(signal.signal, signal.SIGTERM, previous)
        try:
            check_output(out, is_file)
            checkpoint, state = _open(Path(args.checkpoint).expanduser(), stack)
            item = open_item(state, args.item, args.rank)
            if args.module:
                item = item.module(args.module.removesuffix(".") + ".")
            with drafting(out, is_file) as draft:
                what = _write(item, draft, is_file, args)
        except (Damaged, ValueError) as error:
            raise UsageError(f"{args.checkpoint} is damaged: {error}") from None
        except CheckpointError as error:
            raise UsageError(str(error)) from None
        except OSError as error:
            raise UsageError(f"cannot export {args.checkpoint} to {out}: {error.strerror or error}") from None
    print(printable(f"exported {item.name!r} of {checkpoint.path} (step {checkpoint.manifest.step}) to {out}: {what}"))
    return 0


def _parser() -> Parser:
    parser = Parser(
        "rankguard export",
        description="Writes one item of a checkpoint for from_pretrained, PEFT or torch.distributed.checkpoint.",
    )
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help="one checkpoint, or a folder of them, whose newest whole one is read")
    add("out", metavar="OUT", help="a new or empty folder, or a new file whose name ends in .safetensors")
    add("--item", metavar="NAME", help="its name in job.protect() (default: model, or else the only model)")
    add("--format", choices=["safetensors", "dcp"], default="safetensors", help="(default: safetensors)")
    add("--module", metavar="PATH", help="take only this submodule, such as net.encoder")
    add("--state_dict", action="store_true", help="take all tensors under their own keys, even of a PEFT model")
    add("--rank", type=int, metavar="N", help="whose buffers, and per_rank and per_group items, to take (default: 0)")
    add("--max_shard_size", type=parse_size, default="5GB", metavar="SIZE", help="of one file (default: 5GB)")
    return parser


def _open(path: Path, stack: contextlib.ExitStack) -> tuple[StoredCheckpoint, SavedState]:
    def read(path: Path) -> tuple[StoredCheckpoint, SavedState]:
        checkpoint = stack.enter_context(StoredCheckpoint(path))
        return checkpoint, checkpoint.on_disk()

    if not path.exists():
        raise UsageError(f"{path} does not exist")
    return open_named(path, read, lambda bad, damage: _warn(f"skipped the damaged checkpoint {bad}: {damage}"))


def _write(item: Item, draft: Path, is_file: bool, args: argparse.Namespace) -> str:
    if args.format == "dcp":
        from rankguard.cli.export import to_dcp  # only this format needs torch

        return to_dcp.write_folder(item, draft)
    if is_file:
        return to_safetensors.write_file(item, draft, args.state_dict, _warn)
    return to_safetensors.write_folder(item, draft, args.max_shard_size, args.state_dict, _warn)


def _allow_many_open_files() -> None:
    """Every rank's files are open at once."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _warn(text: str) -> None:
    print(f"rankguard: warning: {printable(text)}", file=sys.stderr)
