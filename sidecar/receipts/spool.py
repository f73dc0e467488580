"""The spool: one chain folder's chain, continued across restarts.

Invariants:
- One process holds a chain folder, and the state folder's one key signs every chain.
- A receipt that has an id is never replaced by another while the process lives, whatever the disk does.
- Recovery drops nothing but a last line with no newline. No call ran on such a line: it was never wholly written.
- `public.pem` appears only after a receipt is synced, so that a folder which has it and no receipts has lost them.
  `state.expects_receipts` holds the one exception.
"""

import asyncio
import os
import secrets
import socket
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO, Self

from sidecar import __version__
from sidecar.receipts import state, writer
from sidecar.receipts.chain import CannotCheck, Chain, NotIntact, segment_name, segments_in
from sidecar.receipts.format import (
    VERSION,
    Fields,
    call_salt,
    chain_secret,
    draft,
    link,
    outcome_fields,
    seal_draft,
    timestamp,
)
from sidecar.receipts.marks import Marker, pass_full
from sidecar.receipts.note import VerifierKey
from sidecar.receipts.signer import fast_signer
from sidecar.receipts.state import StateError, StateLocked
from sidecar.receipts.trim import trim_spool
from sidecar.receipts.writer import Segment, SpoolUnavailable, Writer, log
from sidecar.settings.model import Durability

__all__ = ["Spool", "SpoolUnavailable", "StateError", "StateLocked"]

MAX_CHAINS = 1000
_CRASHED = {"name": "UPSTREAM", "result": "UNKNOWN", "outcome": "sidecar_crashed"}


class Spool(Writer):
    """Signs receipts into a chain and stores them. Make one with `open` or `open_free`."""

    @classmethod
    def open(cls, state_dir: Path, tenant: str, durability: Durability, chain_dir: Path | None = None) -> Self:
        """Lock the folder, recover its chain and record a start. Needs a running loop. Raises StateError."""
        chain_dir = chain_dir or state_dir
        try:
            with ExitStack() as undo:
                lock = undo.enter_context(state.claim(state_dir, chain_dir))
                spool = cls(state_dir, chain_dir, tenant, durability, lock)
                undo.pop_all()
                return spool
        except NotIntact as error:
            raise state.damaged(state_dir, error) from None
        except CannotCheck as error:
            raise StateError(str(error)) from None
        except OSError as error:
            raise StateError(
                f"The state folder {state_dir} cannot be used: {error}. "
                "Make it writable, with room to spare, or set `state_dir` to another folder."
            ) from None

    @classmethod
    def open_free(cls, state_dir: Path, tenant: str, durability: Durability) -> Self:
        """Like `open`, in the first of `chains/1`, `chains/2` and so on that no process holds."""
        for number in range(1, MAX_CHAINS + 1):
            with suppress(StateLocked):
                return cls.open(state_dir, tenant, durability, state_dir / state.CHAINS / str(number))
        raise StateLocked(f"{MAX_CHAINS} processes are using the state folder {state_dir}. Stop some of them.")

    def __init__(self, state_dir: Path, chain_dir: Path, tenant: str, durability: Durability, lock: BinaryIO) -> None:
        self._key = state.signing_key(state_dir)
        self._sign, public_key = fast_signer(self._key), self._key.public_key()
        files = segments_in(chain_dir / state.RECEIPTS)
        found = Chain(public_key)
        kept = found.resume(files)
        pass_full(found, kept[:-1], self._key)
        found.follow_files(kept[-1:], recovering=True)
        found.check_acknowledged()
        if not found.seq and state.expects_receipts(chain_dir):
            raise state.damaged(state_dir, f"receipts are missing from {chain_dir / state.RECEIPTS}")
        if found.seq and found.tenant != tenant:
            raise StateError(
                f"The chain in {chain_dir} belongs to the tenant `{found.tenant}`, not `{tenant}`. "
                "Change `tenant` back, or set `state_dir` to a new folder."
            )
        segment = _last_segment(state_dir, chain_dir, files, found)
        self._marker = Marker(self._key, found, segment.path)

        super().__init__(segment, found.seq, sum(file.stat().st_size for file in files), durability)
        self.chain = found.id or secrets.token_hex(16)
        self.state_dir, self._tenant, self._lock, self._prev = state_dir, tenant, lock, found.prev
        self.secret = chain_secret(self._key, self.chain)

        self.chain_dir, self.public_key, self.start_seq = chain_dir, public_key.public_bytes_raw().hex(), found.seq
        self.shipped_bytes = 0
        """How much of `size_bytes` a collector has acknowledged."""
        self.named_policies: set[str] = set()
        """The digests in the decisions since `start_seq`."""

        start = {"public_key": self.public_key, "version": __version__}
        self.append("start", {**start, "workload": {"host": socket.gethostname()}})
        for call in found.open_calls:
            self.append("outcome", outcome_fields(call, _CRASHED, None, None, None))
        try:
            # A crash here leaves some calls still open, for the next start to settle.
            self._store_now()
            state.publish(state_dir, chain_dir, public_key)
        except OSError:
            self._halt()
            raise
        if found.seq and not found.closed:
            log.warning("recovered", extra={"fields": {"chain": self.chain, "open_calls": len(found.open_calls)}})

    def append(self, kind: str, fields: Fields) -> str:
        """Complete `fields` into a receipt, queue it, and return its id. It is signed when it is written.

        Disk trouble never raises: the receipt waits in memory, so callers admit no new work while not `available`.
        Text or an integer that a receipt cannot hold raises ValueError and leaves the chain as it was. A float is not
        looked for: see `format.Value`.
        """
        seq = self.seq
        fields["v"], fields["type"], fields["tenant"] = VERSION, kind, self._tenant
        fields["chain"], fields["seq"], fields["time"] = self.chain, seq, timestamp(time.time_ns())
        self._add(draft(fields))
        self._marker.appended(kind, fields)
        if type(policy := fields.get("policy_digest")) is str:
            self.named_policies.add(policy)
        return f"{self.chain}:{seq}"

    def salt(self, call: str) -> bytes:
        return call_salt(self.secret, call)

    def keep_policy(self, digest: str, canonical: bytes) -> None:
        """Store a policy durably, before any decision names it. Raises OSError."""
        state.write_whole(state.policy_path(self.state_dir, digest), canonical)

    async def trim(self, ack_line: bytes, log_key: VerifierKey) -> None:
        """Delete the segments that this acknowledgement covers. Raises as `trim_spool` does."""
        freed = await asyncio.to_thread(trim_spool, self.chain_dir, self._key, self.chain, ack_line, log_key)
        self.size_bytes -= freed
        self.shipped_bytes -= freed

    async def close(self) -> None:
        """End the chain for now, and unlock the folder. Raises SpoolUnavailable if that could not be stored."""
        if not self._stopped:
            self.append("close", {})
            try:
                # A failing disk gets one more attempt. A job that already hangs has no stall limit left to end it.
                async with asyncio.timeout(writer.STALL_S):
                    await self._synced()
            except TimeoutError:
                raise SpoolUnavailable(f"The disk of {self.state_dir} does not answer.") from None
            finally:
                self._halt()

    def _sealed(self, body: bytes) -> bytes:
        line = seal_draft(body, self._prev, self._sign)
        self._prev = link(line)
        return line

    def _settled(self, lines: list[bytes], filled: Path | None) -> None:
        self._marker.synced(lines, self.synced_seq)
        if filled:
            self._marker.filled(filled)

    def _release(self) -> None:
        super()._release()
        self._lock.close()


def _last_segment(state_dir: Path, chain_dir: Path, files: list[Path], found: Chain) -> Segment:
    """The segment to continue, without its torn line."""
    path = chain_dir / state.RECEIPTS / segment_name(found.tail_seq)
    if files and files[-1] != path:
        raise state.damaged(state_dir, f"{files[-1]} should be named {path.name}, after its first receipt")
    if files and (torn := path.stat().st_size - found.tail_bytes):
        # A crash before the next sync may bring the torn bytes back, to be dropped again.
        os.truncate(path, found.tail_bytes)
        log.warning("torn_line_dropped", extra={"fields": {"file": str(path), "bytes": torn}})
    return Segment(path, found.tail_bytes)
