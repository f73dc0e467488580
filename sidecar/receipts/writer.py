"""Gets lines onto the disk, in order, and says when they are there.

Invariants:
- A line stays in memory until a sync that covers it has succeeded.
- A byte of a segment only ever has one value. After a failure the same bytes are written to the same place and synced
  again, since a failed sync may have discarded them. Nothing is truncated, so the chain cannot fork.
- A segment is created only once the one before it is wholly synced. So only the last line of all can be torn.
- The event loop writes, and never syncs. The thread runs one job at a time: a sync, or a rewrite, during which the
  loop leaves the file alone. Rewrites recover from failures and change segments.
"""

import asyncio
import contextlib
import errno
import logging
import os
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from queue import SimpleQueue

from sidecar.receipts.chain import segment_name
from sidecar.receipts.state import sync_folder, write_at
from sidecar.settings.model import Durability

SEGMENT_BYTES = 16 * 2**20
SYNC_DELAY_S = 0.05
GATHER_TURNS = 5
STALL_S = 10.0
RETRY_S = 1.0

log = logging.getLogger("sidecar")


class SpoolUnavailable(Exception):
    """Receipts cannot be stored at present."""


class Segment:
    """One receipts file. It is opened, and created if need be, by the first rewrite."""

    def __init__(self, path: Path, size: int = 0) -> None:
        self.path = path
        self.written = self.synced = size
        self.descriptor = -1

    def write(self, data: bytes) -> None:
        write_at(self.descriptor, data, self.written)
        self.written += len(data)

    def sync(self) -> None:
        # macOS has no fdatasync.
        getattr(os, "fdatasync", os.fsync)(self.descriptor)
        # Writes to a file that was deleted succeed, and are lost.
        if not os.path.samestat(self._identity, os.stat(self.path)):
            raise OSError(errno.ESTALE, "The file was replaced", str(self.path))

    def rewrite(self, unsynced: bytes) -> None:
        if self.descriptor < 0:
            self.descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o600)
        self._identity = os.fstat(self.descriptor)
        # A crash here leaves an empty last segment, or some of these lines. Recovery continues from either.
        sync_folder(self.path.parent)
        self.written = self.synced
        self.write(unsynced)
        self.sync()

    def close(self) -> None:
        if self.descriptor >= 0:
            with contextlib.suppress(OSError):
                os.close(self.descriptor)
            self.descriptor = -1


class Writer:
    """Takes lines from `seq` on. Every method runs on the event loop, except `_work`."""

    def __init__(self, segment: Segment, seq: int, size_bytes: int, durability: Durability) -> None:
        self.available = True
        self.seq = self.synced_seq = seq
        """The next receipt, and the first that is not yet synced."""
        self.size_bytes = size_bytes
        self.syncs = self.failures = 0
        self.on_synced: Callable[[], None] = lambda: None
        self._segment = segment
        self._durability = durability
        self._loop = asyncio.get_running_loop()
        self._drafts: list[bytes] = []  # Sealing those of one turn of the loop together is faster.
        self._lines: list[bytes] = []  # Not yet synced.
        self._written = 0  # How many of them are in the file.
        self._waiters: deque[tuple[int, asyncio.Future[None]]] = deque()
        self._jobs: SimpleQueue[tuple[Callable[[], None], Callable[[OSError | None], None]] | None] = SimpleQueue()
        self._timer: asyncio.TimerHandle | None = None  # The stall limit during a job; otherwise the next job.
        self._busy = self._flush_due = self._stopped = False
        self._trouble = ""
        threading.Thread(target=self._work, name="spool", daemon=True).start()

    @property
    def unsynced(self) -> int:
        return self.seq - self.synced_seq

    async def stored(self) -> None:
        """Return once everything appended so far is as durable as the setting asks, or raise SpoolUnavailable."""
        if self._durability == "process":
            await asyncio.sleep(0)  # Calls that arrived together share one write.
            self._write()
        if not self.available:
            raise SpoolUnavailable(self._trouble)
        if self.unsynced > (self._written if self._durability == "process" else 0):
            await self._synced()

    def _store_now(self) -> None:
        """Store the first lines without leaving the loop's thread. Raises OSError."""
        self._seal()
        self._segment.rewrite(b"".join(self._lines))
        self._settle(len(self._lines), self._segment.written)

    def _halt(self) -> None:
        self.available, self._stopped, self._trouble = False, True, "The spool is closed."
        self._set_timer(None)
        self._fail_waiters()
        self._jobs.put(None)
        if not self._busy:
            self._release()

    def _release(self) -> None:
        """Called once the writer has stopped and the thread can no longer touch the file."""
        self._segment.close()

    def _sealed(self, body: bytes) -> bytes:
        """Called with each draft once, in order. Returns its line."""
        raise NotImplementedError

    def _settled(self, lines: list[bytes], filled: Path | None) -> None:
        """Called with each line once, when it is synced, and with the segment if these lines were its last."""

    def _add(self, draft: bytes) -> None:
        self._drafts.append(draft)
        self.seq += 1
        self._flush_soon()

    def _seal(self) -> None:
        lines = list(map(self._sealed, self._drafts))
        self._drafts.clear()
        self._lines += lines
        self.size_bytes += sum(map(len, lines))

    def _synced(self) -> asyncio.Future[None]:
        # Each waiter has a future of its own, so cancelling one leaves the others alone.
        waiter = self._loop.create_future()
        self._waiters.append((self.seq, waiter))
        self._flush_soon()
        return waiter

    def _flush_soon(self) -> None:
        if not self._flush_due:
            self._flush_due = True
            self._loop.call_soon(self._flush)

    def _flush(self, turn: int = 0, seen_seq: int = -1) -> None:
        # A sync costs as much as several calls. While receipts keep coming, those of the next turns share it.
        if self._waiters and self.seq != seen_seq and turn < GATHER_TURNS:
            self._loop.call_soon(self._flush, turn + 1, self.seq)
            return
        self._flush_due = False
        self._write()
        if self._busy or self._stopped:
            return
        if self._waiters or (self.available and self._lines and not self._writable()):
            self._begin_job()
        elif self._timer is None and not self.available:
            self._set_timer(self._loop.call_later(RETRY_S, self._begin_job))
        elif self._timer is None and self._lines:
            self._set_timer(self._loop.call_later(SYNC_DELAY_S, self._begin_job))

    def _writable(self) -> bool:
        """Whether the loop may write. This cannot turn true during a rewrite, whose end alone moves `synced`."""
        return self.available and 0 < self._segment.synced < SEGMENT_BYTES

    def _write(self) -> None:
        if self._drafts:
            self._seal()
        if self._written < len(self._lines) and self._writable():
            try:
                # From here a line survives the death of the process, though not yet of the machine.
                self._segment.write(b"".join(self._lines[self._written :]))
                self._written = len(self._lines)
            except OSError as error:
                self._fail(error)
                self._flush_soon()

    def _begin_job(self) -> None:
        self._write()
        segment, count = self._segment, len(self._lines)
        if self._writable():
            self._jobs.put((segment.sync, partial(self._end_job, count, segment.written, False)))
        else:
            data = b"".join(self._lines)
            end_job = partial(self._end_job, count, segment.synced + len(data), True)
            self._jobs.put((partial(segment.rewrite, data), end_job))
        self._busy = True
        self._set_timer(self._loop.call_later(STALL_S, self._fail, f"The disk did not answer in {STALL_S:g} s."))

    def _work(self) -> None:
        while job := self._jobs.get():
            work, end_job = job
            failure = None
            try:
                work()
            except OSError as error:
                failure = error
            # A stalled job can outlast the loop.
            with contextlib.suppress(RuntimeError):
                self._loop.call_soon_threadsafe(end_job, failure)

    def _end_job(self, count: int, offset: int, rewrote: bool, failure: OSError | None) -> None:
        self._busy = False
        self._set_timer(None)
        if self._stopped:
            self._release()
        elif failure:
            self._fail(failure)
        else:
            self._settle(count, offset)
            if rewrote and not self.available:
                self.available = True
                log.info("spool_available", extra={"fields": {"receipts_kept": count}})
        self._flush_soon()

    def _settle(self, count: int, offset: int) -> None:
        """The first `count` lines, which end at `offset`, now survive a power cut."""
        self.syncs += 1
        lines = self._lines[:count]
        del self._lines[:count]
        self.synced_seq += count
        self._written = max(self._written - count, 0)
        segment, synced_seq = self._segment, self.synced_seq
        segment.synced = offset
        self.on_synced()
        # After a failed write, the file may hold bytes past `written`.
        if offset >= SEGMENT_BYTES and not self._written and self.available:
            segment.close()
            self._segment = Segment(segment.path.with_name(segment_name(synced_seq)))
        self._settled(lines, None if segment is self._segment else segment.path)
        while self._waiters and self._waiters[0][0] <= synced_seq:
            if not (waiter := self._waiters.popleft()[1]).done():
                waiter.set_result(None)

    def _fail(self, trouble: OSError | str) -> None:
        self.failures += 1
        self._trouble = f"Receipts cannot be stored in {self._segment.path.parent}: {trouble}"
        if self.available:
            self.available = False
            log.error("spool_unavailable", extra={"fields": {"error": self._trouble}})
        self._fail_waiters()

    def _fail_waiters(self) -> None:
        while self._waiters:
            if not (waiter := self._waiters.popleft()[1]).done():
                waiter.set_exception(SpoolUnavailable(self._trouble))

    def _set_timer(self, timer: asyncio.TimerHandle | None) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = timer
