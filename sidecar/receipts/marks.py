"""Marks let a start digest a full segment instead of reading it line by line.

Invariants:
- A mark is signed by the chain's key. It holds the segment's digest, the hash of the line before the segment, and the
  chain's state at its end. It has no `prev`, so it cannot pass as a receipt.
- The digest is of bytes that this sidecar signed or has checked, so damage on the disk never gets a mark.
- A mark only saves time. If it is missing, torn or does not fit, its segment is read, and any damage is named there.
  So marks are never synced, and the verifier ignores them.
"""

import hashlib
import hmac
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from msgspec import Struct

from sidecar.receipts.chain import Chain, awaits_outcome
from sidecar.receipts.checks import NotIntact, Signed, check_signed, parse, parse_receipt
from sidecar.receipts.format import MAX_LINE_BYTES, VERSION, link, seal

MARKS = "marks"


class Mark(Struct, frozen=True):
    """A segment that follows the line whose `link` is `after`, and ends at `seq` with one whose `link` is `hash`."""

    v: int
    type: Literal["mark"]
    chain: str
    tenant: str
    digest: str
    after: str | None
    seq: int
    hash: str
    closed: bool
    open_calls: list[tuple[str, int]]


_MARK = msgspec.json.Decoder(Signed[Mark])


class _Digest:
    """GMAC under a secret key, which is seven times as fast as SHA-256.

    Two tags under one nonce would give the key away, so a tag is shown only as its hash.
    """

    def __init__(self, key: Ed25519PrivateKey, segment: Path | None = None) -> None:
        secret = hmac.digest(key.private_bytes_raw(), b"mark key", "sha256")
        self._mac = Cipher(algorithms.AES(secret), modes.GCM(bytes(12))).encryptor()
        self.update = self._mac.authenticate_additional_data
        if segment:
            with segment.open("rb", buffering=0) as file:
                while block := file.read(2**18):
                    self.update(block)

    def finish(self) -> str:
        self._mac.finalize()
        return hashlib.sha256(self._mac.tag).hexdigest()


def mark_of(segment: Path) -> Path:
    return segment.parent.with_name(MARKS) / f"{segment.stem}.json"


def pass_full(chain: Chain, segments: list[Path], key: Ed25519PrivateKey) -> None:
    """Move the chain past segments that others follow, and mark those that had to be read. Raises as `Chain.read`."""
    for segment in segments:
        after, mark, digest = chain.prev, _load(segment, key), _Digest(key, segment).finish()
        # Only reading shows whether the chain agrees with an acknowledgement that falls within the segment.
        acknowledged_here = mark and chain.ack and chain.seq <= chain.ack.seq <= mark.seq
        if mark and (mark.v, mark.digest, mark.after) == (VERSION, digest, after) and not acknowledged_here:
            chain.id, chain.tenant, chain.seq, chain.prev = mark.chain, mark.tenant, mark.seq + 1, mark.hash
            chain.closed, chain.open_calls = mark.closed, dict(mark.open_calls)
            continue
        chain.follow_files([segment], recovering=True, to_the_end=False)
        if chain.prev != after:
            assert chain.id is not None and chain.tenant is not None and chain.prev
            end = chain.seq - 1, chain.prev, chain.closed, list(chain.open_calls.items())
            _store(segment, Mark(VERSION, "mark", chain.id, chain.tenant, digest, after, *end), key)


class Marker:
    """Keeps up with a spool's synced lines, so that a segment is marked as it fills, without being read back."""

    def __init__(self, key: Ed25519PrivateKey, found: Chain, segment: Path) -> None:
        """`found` has just been followed to the end of `segment`, if that exists."""
        self._key, self._after, self._open_calls = key, found.tail_prev, dict(found.open_calls)
        self._digest = _Digest(key, segment if found.tail_bytes else None)
        self._unsynced: deque[tuple[int, str, bool]] = deque()

    def appended(self, kind: str, fields: dict[str, Any]) -> None:
        awaits = awaits_outcome(kind, fields.get("decision"), fields.get("via"), fields.get("checks"))
        if awaits is not None:
            self._unsynced.append((fields["seq"], fields.get("call", ""), awaits))

    def synced(self, lines: list[bytes], end_seq: int) -> None:
        if lines:
            self._digest.update(b"".join(lines))
            self._last = lines[-1]
        while self._unsynced and self._unsynced[0][0] < end_seq:
            seq, call, awaits = self._unsynced.popleft()
            if awaits:
                self._open_calls[call] = seq
            else:
                self._open_calls.pop(call, None)

    def filled(self, segment: Path) -> None:
        last, digest, after = parse_receipt(self._last), self._digest.finish(), self._after
        self._digest, self._after = _Digest(self._key), link(self._last)
        end = last.seq, self._after, last.type == "close", list(self._open_calls.items())
        _store(segment, Mark(VERSION, "mark", last.chain, last.tenant, digest, after, *end), self._key)


def _load(segment: Path, key: Ed25519PrivateKey) -> Mark | None:
    with suppress(OSError, NotIntact), mark_of(segment).open("rb") as file:
        mark = parse(line := file.readline(MAX_LINE_BYTES), _MARK).payload
        check_signed(line, key.public_key())
        return mark
    return None


def _store(segment: Path, mark: Mark, key: Ed25519PrivateKey) -> None:
    with suppress(OSError, ValueError):  # The disk is full, or the open calls are too many for one line.
        (path := mark_of(segment)).parent.mkdir(0o700, exist_ok=True)
        path.write_bytes(seal(msgspec.structs.asdict(mark), key))
