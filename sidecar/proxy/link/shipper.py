"""Ships a chain to the collector, at least once.

Invariants:
- Only synced lines are shipped, so the collector never holds a receipt that a crash could take from the spool.
- A line counts as stored only on an acknowledgement that the log's key signed, for that very line.
- The spool is trimmed only behind such an acknowledgement. That runs beside shipping, for which calls may wait.
"""

import asyncio
import hashlib
import logging
import re
import socket
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from sidecar.proxy.link.api import Api, CollectorError, backoff_s
from sidecar.proxy.logs import log, spawn
from sidecar.receipts import state
from sidecar.receipts.ack import verify_ack
from sidecar.receipts.checks import CannotCheck, NotIntact, is_digest
from sidecar.receipts.cursor import Cursor, Trimmed
from sidecar.receipts.format import link
from sidecar.receipts.note import NoteError, VerifierKey
from sidecar.receipts.shipping import HEARTBEAT_S, Code, Enrolment, Heartbeat, Position, Rollback, Stored
from sidecar.receipts.spool import Spool, SpoolUnavailable

HOLD_S = 10
ACK_FILE = "acknowledged.json"
_GATHER_S = 0.1
_SAVE_S = 1
_PATIENCE_S, _MOST_PATIENCE_S = 4, 32
_SLOWEST_BYTES_PER_S = 50_000
_POLICY_DIGEST = re.compile(rb'"policy_digest":"([0-9a-f]{64})"')
_FAULTS = (CollectorError, NotIntact, CannotCheck, NoteError, Trimmed, OSError)
_T = TypeVar("_T")


class Kept(msgspec.Struct, frozen=True):
    """The last acknowledgement, by which a restored backup is noticed."""

    next_seq: int = 0
    log_key: str = ""
    ack: str = ""


def kept_in(chain_dir: Path) -> Kept:
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode((chain_dir / ACK_FILE).read_bytes(), type=Kept)
    return Kept()


class Shipper:
    def __init__(self, api: Api, spool: Spool, policy: Callable[[], tuple[int | None, str]]) -> None:
        self._api, self._spool, self._policy = api, spool, policy
        self._path = f"chains/{spool.chain}"
        self._cursor = Cursor(spool.chain_dir / state.RECEIPTS)
        self._kept = self._saved = kept_in(spool.chain_dir)
        self.next_seq = min(self._kept.next_seq, spool.start_seq)
        """The first receipt that the collector is not known to hold."""
        self.trouble: str | None = None
        self.failures = self.rollbacks = 0
        self.shipped_at = time.time()
        self._log_key: VerifierKey | None = None
        self._uploaded: set[str] = set()
        self._waiters: deque[tuple[int, asyncio.Future[None]]] = deque()
        self._news, self._urgent = asyncio.Event(), asyncio.Event()
        self._beat_at = self._save_at = 0.0
        self._patience_s = _PATIENCE_S
        self._trimming: asyncio.Task[None] | None = None
        self._closing = False
        spool.on_synced = self._news.set

    @property
    def backlog(self) -> int:
        return self._spool.seq - self.next_seq

    async def stored(self) -> None:
        """Return once the collector holds everything appended so far. Raises SpoolUnavailable."""
        self._waiters.append(waiter := (self._spool.seq, asyncio.get_running_loop().create_future()))
        try:
            async with asyncio.timeout(HOLD_S):
                await self._spool.stored()
                self._hurry()
                await waiter[1]
        except TimeoutError:
            raise SpoolUnavailable(self.trouble or "The collector does not answer.") from None
        finally:
            waiter[1].cancel()
            while self._waiters and self._waiters[0][1].done():
                self._waiters.popleft()

    def report_now(self) -> None:
        self._beat_at = 0
        self._hurry()

    def finish(self) -> None:
        """Make `run` return once the closed chain is shipped."""
        self._closing = True
        self._hurry()

    async def run(self) -> None:
        await self._move_to(self.next_seq)
        failures = 0
        while not (self._closing and self.next_seq >= self._spool.synced_seq):
            self._news.clear()
            self._urgent.clear()
            try:
                await self._step()
            except _FAULTS as error:
                self._failed(error)
                failures += 1
                if self._closing and failures > 3:
                    break
                await asyncio.sleep(backoff_s(failures, 0.25))
                if not (self._waiters or self._closing):
                    await _wait(self._urgent, backoff_s(failures, 5))
                continue
            failures, self._patience_s = 0, _PATIENCE_S
            if self.trouble is not None:
                self.trouble = None
                log(logging.INFO, "shipping_resumed", backlog=self.backlog)
            if not self._closing:
                await _wait(self._news, _SAVE_S)
                if not self._waiters:
                    await _wait(self._urgent, _GATHER_S)
        if self._trimming:
            await self._trimming
        with suppress(OSError):
            self._save(self._kept)

    async def _move_to(self, seq: int) -> None:
        if self._trimming:
            await self._trimming
        self.next_seq = seq
        with suppress(OSError, Trimmed):
            self._spool.shipped_bytes = await asyncio.to_thread(self._cursor.bytes_before, seq)

    async def _ask(self, method: str, path: str, answer: type[_T], body: object) -> _T:
        """A silent connection is given up within a call's hold. A slow collector gets longer each time."""
        sending_s = len(body) / _SLOWEST_BYTES_PER_S if isinstance(body, bytes) else 0
        try:
            async with asyncio.timeout(self._patience_s + sending_s):
                return await self._api.call(method, path, answer, body)
        except TimeoutError:
            self._patience_s = min(2 * self._patience_s, _MOST_PATIENCE_S)
            raise CollectorError(Code.UNAVAILABLE, "The collector does not answer in time.") from None

    async def _step(self) -> None:
        if self._log_key is None:
            await self._enrol()
        end = self._spool.synced_seq
        while True:
            await self._upkeep()
            if self.next_seq >= end:
                break
            await self._ship(*await asyncio.to_thread(self._cursor.read, self.next_seq, end))
        self.shipped_at = time.time()

    async def _enrol(self) -> None:
        spool = self._spool
        enrolment = Enrolment(spool.public_key, spool.secret.hex(), {"host": socket.gethostname() or "unknown"})
        position = await self._ask("PUT", self._path, Position, enrolment)
        if self._lost(position):
            await self._ask("POST", f"{self._path}/rollback", Position, Rollback(self._kept.ack))
            self.rollbacks += 1
            log(logging.ERROR, "collector_rolled_back", acknowledged=self._kept.next_seq, held=position.next_seq)
            self._kept = Kept()
        # Whatever the collector holds past this process's own acknowledgements is compared, by sending it again.
        if (seq := min(position.next_seq, max(self.next_seq, spool.start_seq))) != self.next_seq:
            await self._move_to(seq)
        self._log_key, self._beat_at = VerifierKey.parse(position.log_key), 0
        self._uploaded.clear()

    def _lost(self, position: Position) -> bool:
        return bool(self._kept.ack) and (
            position.next_seq < self._kept.next_seq or position.log_key != self._kept.log_key
        )

    async def _ship(self, batch: bytes, count: int) -> None:
        named = self._spool.named_policies
        if self.next_seq < self._spool.start_seq:
            named = named | {digest.decode() for digest in set(_POLICY_DIGEST.findall(batch))}
        # An export needs each policy that a decision names, so the policy goes first.
        await self._upload(named - self._uploaded)
        stored = await self._ask("POST", f"{self._path}/receipts", Stored, batch)
        await self._upload(set(filter(is_digest, stored.missing_policies)))
        assert self._log_key
        ack = verify_ack(stored.ack.encode(), self._log_key, self._spool.chain)
        last = batch[batch.rfind(b"\n", 0, -1) + 1 :]
        if (ack.seq + 1, ack.hash) != (self.next_seq + count, link(last)):
            raise CollectorError(Code.INVALID, "The collector acknowledged another receipt than the one sent.")
        self.next_seq = ack.seq + 1
        self._spool.shipped_bytes += len(batch)
        self._kept = Kept(self.next_seq, str(self._log_key), stored.ack)
        while self._waiters and self._waiters[0][0] <= self.next_seq:
            if not (waiter := self._waiters.popleft()[1]).done():
                waiter.set_result(None)

    async def _upload(self, digests: set[str]) -> None:
        for digest in digests:
            path = state.policy_path(self._spool.state_dir, digest)
            # A policy that was deleted or damaged must not keep receipts from the log, which records its absence.
            with suppress(FileNotFoundError):
                if hashlib.sha256(policy := await asyncio.to_thread(path.read_bytes)).hexdigest() == digest:
                    await self._ask("PUT", f"policies/{digest}", bytes, policy)
            self._uploaded.add(digest)

    async def _upkeep(self) -> None:
        now = time.monotonic()
        if now >= self._beat_at:
            self._beat_at = now + HEARTBEAT_S
            beat = Heartbeat(*self._policy(), self.backlog)
            if self._lost(await self._ask("POST", f"{self._path}/heartbeat", Position, beat)):
                raise CollectorError(Code.GAP, "The collector holds less than it acknowledged.")
        busy = self._closing or (self._trimming and not self._trimming.done())
        if now >= self._save_at and self._kept != self._saved and self._kept.ack and not busy:
            self._save_at = now + _SAVE_S
            assert self._log_key
            self._trimming = spawn(self._trim(self._kept, self._log_key))

    async def _trim(self, kept: Kept, log_key: VerifierKey) -> None:
        try:
            # Trimming comes first: on a full disk it is what makes room.
            await self._spool.trim(kept.ack.encode(), log_key)
            await asyncio.to_thread(self._save, kept)
        except _FAULTS as error:
            log(logging.WARNING, "trim_failed", detail=str(error))

    def _save(self, kept: Kept) -> None:
        if kept != self._saved:
            state.write_whole(self._spool.chain_dir / ACK_FILE, msgspec.json.encode(kept))
            self._saved = kept

    def _failed(self, error: Exception) -> None:
        self.failures += 1
        self._log_key = None  # Enrolling again is how the collector's position is learnt.
        trouble = str(error)
        if isinstance(error, Trimmed):
            trouble = (
                "The collector lacks receipts that the spool has trimmed. Restore it, or set the state folder aside."
            )
        if trouble != self.trouble:
            log(logging.ERROR, "shipping_failed", detail=trouble, backlog=self.backlog)
        self.trouble = trouble

    def _hurry(self) -> None:
        self._news.set()
        self._urgent.set()


async def _wait(event: asyncio.Event, timeout_s: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()
