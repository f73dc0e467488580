"""The checks of one line: steps 1 to 6 of "Verification" in docs/receipts.md. No I/O.

The verifier, a sidecar's recovery and the collector's ingest all follow a chain through `Head`.
"""

import codecs
import re
from itertools import zip_longest
from typing import Any, Generic, TypeVar

import msgspec
import orjson
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from msgspec import Struct
from nacl.bindings import crypto_sign_BYTES, crypto_sign_open
from nacl.exceptions import BadSignatureError

from sidecar.protocol.text import printable
from sidecar.receipts.format import ENTRY_TYPES, MAX_LINE_BYTES, VERSION, canonical, frame, link

UNSEEN = "unseen"
"""Stands for the hash of a line that is not at hand: it was pruned, or lies before what is being read."""

_SHOWN_CHARS = 1000
_T = TypeVar("_T")

is_digest = re.compile("[0-9a-f]{64}").fullmatch


class Place(Struct, frozen=True, gc=False):
    file: str
    line: int
    receipt: str | None
    """The id that belongs here. Unknown until one receipt has been read."""
    entry: int | None = None
    """The index in the log, for a line of an export."""


class NotIntact(Exception):
    """The record fails a step of verification."""

    def __init__(self, step: int, problem: str, expected: object, found: object, place: Place | None = None) -> None:
        self.step, self.problem, self.expected, self.found, self.place = step, problem, expected, found, place

    def __str__(self) -> str:
        where = ""
        if place := self.place:
            where = f"{place.file}, line {place.line}" + (f", receipt {place.receipt}: " if place.receipt else ": ")
        return excerpt(f"{where}{self.problem} (expected {self.expected}, found {self.found})")


class CannotCheck(Exception):
    """Nothing can be said about the record, for good or ill."""


def excerpt(text: str) -> str:
    """Text from a receipt, made short and safe for a terminal."""
    return printable(text[:_SHOWN_CHARS]) + "..." * (len(text) > _SHOWN_CHARS)


def first_check(checks: object) -> dict[str, Any]:
    """An outcome's UPSTREAM check, or an empty one."""
    return checks[0] if isinstance(checks, list) and checks and isinstance(checks[0], dict) else {}


class Payload(Struct, gc=False):
    """The fields that verification reads. Others are covered by the signature and otherwise left alone.

    Only the fields that place a receipt in its chain must have their types. Any other reads as absent if it has another
    shape: a signed receipt cannot be withdrawn, so refusing it would keep the rest of its chain out of the log.
    """

    v: int
    type: str
    chain: str
    seq: int
    prev: str | None
    time: str
    tenant: str
    public_key: Any = None
    call: Any = ""
    decision: Any = None
    via: Any = None
    policy_digest: Any = None
    checks: Any = None
    log: None = None
    """Only what a log signs names a log, so nothing can pass as both that and a receipt."""

    def __post_init__(self) -> None:
        if not isinstance(self.call, str):
            self.call = ""
        # The digest becomes part of a path and of a URL.
        if not (isinstance(self.policy_digest, str) and is_digest(self.policy_digest)):
            self.policy_digest = None


class Signed(Struct, Generic[_T], gc=False):
    """The form of every signed line."""

    payload: _T
    sig: str


_RECEIPT = msgspec.json.Decoder(Signed[Payload])


class Head:
    """Where a chain stands: `seq` and `prev` are what its next receipt must carry.

    The collector makes one from stored state, calls `follow` on each line of a batch, and stores `seq` and `prev`.
    Without a key, id or tenant, they are taken from the chain's first receipt.
    """

    def __init__(
        self,
        key: Ed25519PublicKey | None,
        id: str | None = None,
        tenant: str | None = None,
        seq: int = 0,
        prev: str | None = None,
    ) -> None:
        self.key, self.id, self.tenant, self.seq, self.prev = key, id, tenant, seq, prev

    def follow(self, line: bytes) -> Payload:
        """Check the next line, with its newline, and move past it.

        Raises NotIntact, or CannotCheck for a newer format, and then `seq` and `prev` are as they were.
        """
        payload = parse_receipt(line)
        self.admit(payload, line, thorough=True)
        return payload

    def admit(self, payload: Payload, line: bytes, *, thorough: bool) -> None:
        """`follow` for a parsed line. Unless `thorough`, the caller answers for `check_signed`."""
        # Step 2: it is in exactly the canonical bytes.
        signed = _check_form(line) if thorough or payload.v != VERSION else None

        # Step 3: the chain begins with a start, and every start names the one key.
        if self.seq == 0:
            self._begin(payload)
        if payload.type == "start":
            self.key = named_key(payload.public_key, self.key)

        # Step 4: that key signed the payload. Only then is its version believed.
        if signed:
            assert self.key
            _check_signature(self.key, *signed)
        check_version(payload.v)

        # Step 5: it belongs at this place in this chain.
        if payload.chain != self.id:
            raise NotIntact(5, "the receipt is from another chain", self.id, payload.chain)
        if payload.tenant != self.tenant:
            raise NotIntact(5, "the receipt is for another tenant", self.tenant, payload.tenant)
        self.check_seq(payload.seq)

        # Step 6: it links to the line before.
        if payload.prev != self.prev and self.prev != UNSEEN:
            raise NotIntact(6, "`prev` is not the hash of the line before", self.prev, payload.prev)

        self.seq += 1
        self.prev = link(line)

    def check_seq(self, seq: int) -> None:
        if seq != self.seq:
            problem = "receipts are missing or out of order" if seq > self.seq else "a receipt is repeated"
            raise NotIntact(5, problem, f"seq {self.seq}", f"seq {seq}")

    def _begin(self, payload: Payload) -> None:
        if self.id is None:
            self.id, self.tenant = payload.chain, payload.tenant
        if payload.type != "start" or payload.seq != 0:
            found = f"`{payload.type}` at seq {payload.seq}"
            raise NotIntact(3, "the beginning of the chain is missing", "`start` at seq 0", found)


def named_key(named: str | None, known: Ed25519PublicKey | None = None) -> Ed25519PublicKey:
    """The key that a line names in hex, which must be the known one if there is one."""
    try:
        key = known or Ed25519PublicKey.from_public_bytes(bytes.fromhex(named or ""))
    except (ValueError, TypeError):
        raise NotIntact(3, "the line names no usable key", "32 bytes in hex", named) from None
    if named != (expected := key.public_bytes_raw().hex()):
        raise NotIntact(3, "the line names another key", expected, named)
    return key


def parse(line: bytes, decoder: msgspec.json.Decoder[_T]) -> _T:
    """Steps 1 and 2, short of the canonical form: the line is whole and has the decoder's shape."""
    whole = line.endswith(b"\n")
    if len(line) + (not whole) > MAX_LINE_BYTES:
        raise NotIntact(1, "the line is too long", f"at most {MAX_LINE_BYTES} bytes", "more")
    if not whole:
        problem = "the line is incomplete: a crash tore it, or the file was cut"
        raise NotIntact(1, problem, "a newline at its end", f"{len(line)} bytes with none")
    try:
        return decoder.decode(line)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise _malformed(line, error) from None


def parse_receipt(line: bytes) -> Payload:
    """What a line claims, before any signature is checked. Raises NotIntact."""
    payload = parse(line, _RECEIPT).payload
    if payload.type in ENTRY_TYPES:
        raise NotIntact(2, "the line is not a receipt", "a sidecar's type", f"the log's own `{payload.type}`")
    return payload


def check_version(version: int) -> None:
    if version != VERSION:
        raise CannotCheck(f"The record is in format {version}. Use a newer version of Sidecar.")


def check_signed(line: bytes, key: Ed25519PublicKey) -> None:
    """Raises NotIntact unless a line that was parsed is in canonical form, and `key` signed it."""
    _check_signature(key, *_check_form(line))


def _check_signature(key: Ed25519PublicKey, body: bytes, signature: bytes) -> None:
    try:
        # libsodium is a quarter faster than OpenSSL. It takes the two as one, so the length alone says where they part.
        if len(signature) != crypto_sign_BYTES:
            raise BadSignatureError
        crypto_sign_open(signature + body, key.public_bytes_raw())
    except BadSignatureError:
        expected = f"a signature by {key.public_bytes_raw().hex()}"
        problem = "the line was changed after signing, or another key signed it"
        raise NotIntact(4, problem, expected, "one that does not match") from None


def _check_form(line: bytes) -> tuple[bytes, bytes]:
    """The signed bytes and the signature of a line that is in canonical form."""
    try:
        receipt = orjson.loads(line)
        body, signature = canonical(receipt["payload"]), bytes.fromhex(receipt["sig"])
    except ValueError as error:
        raise _malformed(line, error) from None
    if line != (expected := frame(body, signature)):
        at = next(index for index, (ours, theirs) in enumerate(zip_longest(expected, line)) if ours != theirs)
        wanted, found = (repr(text[at : at + 24])[1:] for text in (expected, line))
        raise _converted(line) or NotIntact(2, f"the line is not in canonical form at byte {at + 1}", wanted, found)
    return body, signature


def _malformed(line: bytes, error: Exception) -> NotIntact:
    return _converted(line) or NotIntact(2, "the line is not a receipt", "a payload and its signature", error)


def _converted(line: bytes) -> NotIntact | None:
    advice = "as an editor or a text-mode transfer does. Copy the original again, byte for byte"
    if line.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return NotIntact(2, f"a byte order mark was added, {advice}", "plain UTF-8", "a BOM")
    if line.endswith(b"\r\n"):
        return NotIntact(2, f"line endings were converted, {advice}", "LF", "CRLF")
    return None
