"""The job's folder of checkpoints: this host's share in writing one, with retries, and in reading the newest."""

import asyncio
import contextlib
import os
import shlex
import time
from functools import partial
from pathlib import Path

from rankguard.checkpoint import disk
from rankguard.checkpoint.folder import Damaged, Folder, age
from rankguard.checkpoint.image import Image
from rankguard.checkpoint.manifest import image_name, read_manifest
from rankguard.checkpoint.publishing import discard
from rankguard.errors import CheckpointError
from rankguard.launcher.output.journal import printable
from rankguard.launcher.saving.background import in_background
from rankguard.launcher.saving.passes import Passes
from rankguard.launcher.saving.site import Site
from rankguard.launcher.saving.snapshots import Snapshot
from rankguard.proto import control_pb2 as pb

_RETRY_SECONDS = (0.5, 1.0, 2.0)
# Beyond this, a checkpoint that waits for the disk gives way to a newer one; on several hosts, training waits.
_QUEUE_BYTES, _QUEUE_LENGTH = 64 << 20, 256


class Archive:
    def __init__(self, site: Site) -> None:
        self.queue: list[Snapshot] = []  # the first is in hand
        self.passes: Passes | None = None  # if other hosts may write here
        self.written = pb.Written()  # the newest that this host has published or read
        self.done = pb.Written(step=-1)  # the newest for which it has done its share
        self.wanted_mark = 0
        self._site = site
        self._newest: Path | None = None
        self._resumed_from = ""
        self._damaged: set[Path] = set()

    @property
    def folder(self) -> Folder:
        site = self._site
        return Folder(site.protection.named_folder or site.journal.folder / "checkpoints" / site.lineup.roster.job)

    @property
    def is_shared(self) -> bool:
        return bool(self._site.protection.named_folder) or self._site.lineup.roster.one_log_folder

    @property
    def is_behind(self) -> bool:
        return _is_long(self.queue)

    def draft_of(self, snapshot: Snapshot) -> Path:
        return self.folder.draft(snapshot.step, self._origin_of(snapshot))

    def sweep(self) -> None:
        for name in self.folder.sweep():
            self._site.journal.warn(f"skipped and removed the partial checkpoint {self.folder.path / name}")

    def forget_if_moved(self) -> None:
        if self._newest and not self._newest.exists():
            self._newest, self.written = None, pb.Written()

    # Reading

    async def load(self, snapshot_id: int, no_newer: str = "") -> Snapshot | None:
        """This host's share of the newest whole one. Raises CheckpointError if there are some, and none can be used."""
        skipped: list[tuple[Path, Damaged]] = []
        read = partial(self._read, asyncio.get_running_loop(), snapshot_id)
        found = await in_background(
            partial(self.folder.open_newest, read, lambda *pair: skipped.append(pair), no_newer)
        )
        for path, damage in skipped:
            if path not in self._damaged:
                self._damaged.add(path)
                self._site.journal.warn(f"skipped the damaged checkpoint {path}: {damage}")
        if found and found.read_from:
            self.note_read(found.held())
        return found

    def note_read(self, held: pb.Held) -> None:
        self._note_published(held.mark, held.step, Path(os.fsdecode(held.path)))
        self.done, self._resumed_from = self.written, self._resumed_from or self.written.path

    def _read(self, loop: asyncio.AbstractEventLoop, snapshot_id: int, path: Path) -> Snapshot:
        site, listing = self._site, read_manifest(path)
        snapshot = Snapshot(snapshot_id, 0, listing.step, listing.world_size, read_from=path)

        async def make_room() -> None:
            for image in range(listing.world_size):
                if (rank := image % site.world_size) in site.crew.ranks:
                    snapshot.regions[image] = site.regions.take(rank, listing.files[image_name(image)].bytes)

        asyncio.run_coroutine_threadsafe(make_room(), loop).result()
        disk.read_images(path, listing, lambda image, *piece: snapshot.regions[image].write(*piece), snapshot.regions)
        try:
            for region in snapshot.regions.values():
                contents = Image.parse(region.view()).contents
                snapshot.mark, snapshot.loop = contents.mark, contents.loop
        except ValueError as error:
            raise Damaged(str(error)) from None
        return snapshot

    # Writing

    def submit(self, snapshot: Snapshot) -> None:
        self.make_room(self.queue)
        self.queue.append(snapshot)
        if len(self.queue) == 1:
            self._site.tasks.start(self._work_off())

    async def settle(self) -> None:
        await self._site.changes.until(lambda: not self.queue)

    def make_room(self, queue: list[Snapshot]) -> None:
        while _is_long(queue) and not self._site.lineup.several:
            self.abandon(dropped := queue.pop(1))
            self._site.journal.warn(
                f"the disk does not keep up, so the checkpoint of step {dropped.step} gives way to a newer"
            )

    def abandon(self, snapshot: Snapshot) -> None:
        if not self._site.lineup.several:  # else others may be writing there, and the next checkpoint clears it
            discard(self.draft_of(snapshot))

    def give_up(self, snapshot: Snapshot, problem: str) -> None:
        self.abandon(snapshot)
        newest = self._newest_known()
        kept = f"the newest checkpoint is still of step {age(newest)[0]}" if newest else "there is no checkpoint"
        sentence = f"step {snapshot.step} was NOT saved: {problem}; {kept}"
        self._site.announce("checkpoint_failed", sentence, step=snapshot.step, message=problem)
        self._site.tell_stored(snapshot, 0.0, error=printable(problem))

    async def _work_off(self) -> None:
        while self.queue:
            await self._write(self.queue[0])
            del self.queue[0]
            self._site.regions.trim()
            self._site.changes.notify()

    async def _write(self, snapshot: Snapshot) -> None:
        began = time.monotonic()
        for pause in (*_RETRY_SECONDS, None):
            try:
                path, is_news = await in_background(partial(self._contribute, snapshot))
                break
            except CheckpointError as error:
                return self.give_up(snapshot, str(error))
            except OSError as error:
                problem = f"{error.strerror} in {self.folder.path}"
                if pause is None:
                    return self.give_up(snapshot, problem)
                if pause == _RETRY_SECONDS[0]:
                    self._site.journal.warn(
                        f"cannot write the checkpoint of step {snapshot.step}: {problem}; trying again"
                    )
                await asyncio.sleep(pause)
        self.done = pb.Written(mark=snapshot.mark, step=snapshot.step)
        if path:
            self._note_published(snapshot.mark, snapshot.step, path)
        return await self._follow_up(snapshot, path, began) if path and is_news else None

    def _contribute(self, snapshot: Snapshot) -> tuple[Path | None, bool]:
        """The checkpoint, once all hosts' images are there, and whether it was this host that published it."""
        draft, origin = self.draft_of(snapshot), self._origin_of(snapshot)
        if self._site.lineup.several and (path := self._published_as(snapshot.step, origin)):
            return path, False
        self._check_pass()
        disk.write_images(draft, {image: region.view() for image, region in snapshot.regions.items()})
        if not disk.seal(draft, snapshot.step, snapshot.images, origin):
            return None, False
        try:
            self._check_pass()
            path = self.folder.publish(draft, snapshot.step)
        finally:
            disk.unseal(draft)
        disk.clear_receipts(path)
        return path, True

    def _check_pass(self) -> None:
        if self.passes and not self.passes.is_valid:
            raise CheckpointError("this host is fenced off, since another has taken its ranks")

    def has_reached(self, step: int) -> bool:
        """Whether some host of this launch has published that step, or a later one."""
        with contextlib.suppress(OSError, CheckpointError):
            for path in self.folder.checkpoints()[:1]:
                return age(path)[0] >= step and read_manifest(path).origin.startswith(self._site.lineup.roster.job)
        return False

    def _published_as(self, step: int, origin: str) -> Path | None:
        for path in self.folder.checkpoints():
            with contextlib.suppress(CheckpointError):
                if age(path)[0] == step and read_manifest(path).origin == origin:
                    return path
        return None

    async def _follow_up(self, snapshot: Snapshot, path: Path, began: float) -> None:
        site = self._site

        def tidy() -> None:
            self.folder.discard_drafts_before(self._origin_of(snapshot))
            self.folder.tidy(path, site.protection.keep, self._damaged)

        size = sum(snapshot.sizes.values())
        with contextlib.suppress(CheckpointError):
            size = sum(stamp.bytes for stamp in (await in_background(partial(read_manifest, path))).files.values())
        try:
            await in_background(tidy)
        except OSError as error:
            site.journal.warn(f"cannot move `latest`, so older checkpoints stay: {error.strerror}", once=True)
        seconds = time.monotonic() - began
        sentence = f"saved step {snapshot.step} in {path} ({size / 1e6:,.1f} MB, {seconds:.2f} s in the background)"
        site.announce(
            "checkpoint_saved", sentence, step=snapshot.step, path=str(path), bytes=size, seconds=round(seconds, 6)
        )
        site.tell_stored(snapshot, seconds, path=printable(str(path)))

    def _note_published(self, mark: int, step: int, path: Path) -> None:
        self._newest, self.written = path, pb.Written(mark=mark, step=step, path=printable(str(path)))

    def _origin_of(self, snapshot: Snapshot) -> str:
        return f"{self._site.lineup.roster.job}-{snapshot.id:016x}"

    def _newest_known(self) -> Path | None:
        with contextlib.suppress(OSError):
            if self._site.lineup.several:  # another host may have published it
                return next((path for path in self.folder.checkpoints() if path not in self._damaged), None)
        return self._newest

    def how_to_resume(self, end: pb.End) -> str:
        if not (newest := Path(end.saved.path) if end.saved.path else self._newest_known()):
            return ""
        step = age(newest)[0]
        if not self._site.protection.named_folder:
            folder = self.folder.path if self.is_shared else newest.parent
            return f"step {step}; to go on from it, add --checkpoint_dir={shlex.quote(str(folder))}"
        resumable = end.exit_code and (printable(str(newest)) != self._resumed_from or end.exit_code != 1)
        return f"step {step}; the same command goes on from it" if resumable else ""


def _is_long(queue: list[Snapshot]) -> bool:
    return len(queue) > _QUEUE_LENGTH or sum(sum(waiting.sizes.values()) for waiting in queue[1:]) > _QUEUE_BYTES
