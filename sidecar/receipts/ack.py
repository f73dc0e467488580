"""The collector's acknowledgement of a chain, and the trim with which a sidecar countersigns one. No I/O.

Both are one signed line. Neither has `prev` or `index`, so neither can pass as a receipt or as an entry of a log.
"""

from typing import Literal

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from msgspec import Struct

from sidecar.receipts.checks import NotIntact, Signed, check_signed, check_version, named_key, parse
from sidecar.receipts.format import VERSION, seal
from sidecar.receipts.note import NoteError, Signer, VerifierKey


class Ack(Struct, frozen=True):
    """The log holds the chain from its start through `seq`, and `hash` is the `link` of that line."""

    v: int
    type: Literal["ack"]
    log: str
    chain: str
    seq: int
    hash: str


class Trim(Struct, frozen=True):
    """The sidecar itself deleted its chain through `seq`, whose `link` is `hash`, behind an acknowledgement."""

    v: int
    type: Literal["trim"]
    chain: str
    tenant: str
    public_key: str
    seq: int
    hash: str
    closed: bool
    open_calls: list[tuple[str, int]]
    """Each call that was open after `seq`, and the seq of its decision."""
    log_key: str
    ack: str
    """The acknowledgement's line, for `seq` or later."""


_ACK, _TRIM = msgspec.json.Decoder(Signed[Ack]), msgspec.json.Decoder(Signed[Trim])


def seal_ack(signer: Signer, chain: str, seq: int, link: str) -> bytes:
    """The line, with its newline, for a committed receipt: that is `head.seq - 1` and `head.prev`."""
    return seal(msgspec.structs.asdict(Ack(VERSION, "ack", signer.origin, chain, seq, link)), signer.key)


def verify_ack(line: bytes, key: VerifierKey, chain: str) -> Ack:
    """Raises NotIntact, or CannotCheck for a newer format. Compare its `hash` with the chain's own line."""
    ack = parse(line, _ACK).payload
    check_signed(line, key.key)
    check_version(ack.v)
    if (ack.log, ack.chain) != (key.origin, chain):
        found = f"{ack.chain} in {ack.log}"
        raise NotIntact(3, "the acknowledgement is for another chain", f"{chain} in {key.origin}", found)
    return ack


def seal_trim(trim: Trim, key: Ed25519PrivateKey) -> bytes:
    return seal(msgspec.structs.asdict(trim), key)


def verify_trim(line: bytes, key: Ed25519PublicKey | None) -> tuple[Trim, Ack]:
    """A trim that the chain's key signed, and the acknowledgement that covers it. Raises as `verify_ack` does."""
    trim = parse(line, _TRIM).payload
    check_signed(line, named_key(trim.public_key, key))
    check_version(trim.v)
    try:
        ack = verify_ack(trim.ack.encode(), VerifierKey.parse(trim.log_key), trim.chain)
    except NoteError:
        raise NotIntact(3, "the trim names no usable log", "a verifier key", trim.log_key) from None
    if not 0 <= trim.seq <= ack.seq:
        raise NotIntact(3, "more was trimmed than was acknowledged", f"at most seq {ack.seq}", f"seq {trim.seq}")
    return trim, ack
