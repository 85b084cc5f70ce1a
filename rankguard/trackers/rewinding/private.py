"""All use of the private API of torch's SummaryWriter and of wandb."""

import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

_WRITER_METHODS = ("_get_file_writer", "add_scalars")  # each write calls the first; the second opens further files

_REPEATED_RECORDS = ("config", "summary", "metric", "files", "artifact", "alert")
_MARK = "rankguard"
# A run's file is a LevelDB log, after a header of wandb's own.
_FILE_HEADER_BYTES = 7
_BLOCK_BYTES = 32768
_CHUNK_HEADER = struct.Struct("<IHB")  # a checksum, the length and the kind
_LAST_CHUNK_KINDS = (1, 4)


# SummaryWriter


def watch_writes(writer: Any, notify: Callable[[], None]) -> Callable[[], None]:
    """Returns a function that ends it."""

    def notifying(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: object, **kwargs: object) -> Any:
            try:
                return method(*args, **kwargs)
            finally:
                notify()

        return call

    def stop() -> None:
        for name in _WRITER_METHODS:
            vars(writer).pop(name, None)

    vars(writer).update({name: notifying(getattr(writer, name)) for name in _WRITER_METHODS})
    return stop


def open_event_files(writer: Any) -> list[Path]:
    return [Path(each.event_writer._file_name) for each in (writer.all_writers or {}).values()]


# wandb


def watch_records(run: Any, notify: Callable[[bytes], None]) -> None:
    """`notify` gets each record that adds to the run's contents, with media already stored as files."""
    interface = run._interface

    def publish(record: Any, **options: object) -> None:
        if record.WhichOneof("record_type") in _REPEATED_RECORDS or record.request.HasField("partial_history"):
            notify(record.SerializeToString())
        type(interface)._publish(interface, record, **options)

    interface._publish = publish


def stop_watching_records(run: Any) -> None:
    if run._interface:
        vars(run._interface).pop("_publish", None)


def publish_again(run: Any, data: bytes) -> None:
    record = _records().Record.FromString(data)
    if record.request.HasField("partial_history"):  # the run counts its steps as log() does
        row = record.request.partial_history
        run._local_step = max(run._local_step, row.step.num)
        run._local_step += row.action.flush if row.HasField("action") else not row.HasField("step")
    type(run._interface)._publish(run._interface, record)


def mark(run: Any) -> None:
    """With a record that says nothing."""
    run._interface._publish(_records().Record(uuid=_MARK, config={}))


def records_before_mark(path: Path) -> Iterator[bytes]:
    """For `publish_again`, from the file of a finished run."""
    for record in map(_records().Record.FromString, _entries_of(path)):
        if record.uuid == _MARK:
            return
        if record.HasField("history"):
            row = {"item": record.history.item, "step": record.history.step, "action": {"flush": True}}
            yield _records().Record(request={"partial_history": row}).SerializeToString()
        elif (kind := record.WhichOneof("record_type")) in _REPEATED_RECORDS:
            yield _records().Record(**{kind: getattr(record, kind)}).SerializeToString()


def become(run: Any, other: Any) -> None:
    """The script may hold the Run. It takes the place of the other, which nothing but wandb itself has seen."""
    object.__setattr__(run, "__dict__", vars(other))
    vars(other)["finish"] = other.finish  # wandb knows its active run by identity


def settings_for_restart(run: Any, run_id: str, root: str) -> Any:
    return run.settings.model_copy(update={"run_id": run_id, "root_dir": root, "x_sync_dir_suffix": ""})


def _records() -> Any:
    from wandb.proto import wandb_internal_pb2

    return wandb_internal_pb2


def _entries_of(path: Path) -> Iterator[bytes]:
    entry = b""
    with path.open("rb") as file:
        offset = _FILE_HEADER_BYTES
        while block := file.read(_BLOCK_BYTES):
            while offset + _CHUNK_HEADER.size <= len(block):
                _, length, kind = _CHUNK_HEADER.unpack_from(block, offset)
                offset += _CHUNK_HEADER.size + length
                entry += block[offset - length : offset]
                if kind in _LAST_CHUNK_KINDS:
                    yield entry
                    entry = b""
            offset = 0
