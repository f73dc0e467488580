"""The bytes of a receipt, as docs/receipts.md defines them. No I/O."""

import hashlib
import hmac
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import orjson
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.hmac import HMAC

VERSION = 1
MAX_LINE_BYTES = 16 * 2**20
MODEL_CALL = "m-"
"""How the id of a model call starts, so that recovery knows its kind."""
ENTRY_TYPES = frozenset({"time", "enrolment", "policy", "token", "approval", "fork", "prune"})
"""The types of the collector's own entries in a log. No receipt has one of them."""

Value = str | int | orjson.Fragment | Sequence["Value"] | Mapping[str, "Value"] | None
"""What a receipt can hold, under ASCII keys. A part whose type does not show that goes through `checked`."""
Fields = dict[str, Value]

_SCALARS = frozenset({str, int, bool, type(None)})
_GAP = orjson.Fragment(b"\0")  # JSON holds no other raw NUL.
_FRAME_BYTES = 256  # Room for the frame, the signature and a `prev`.
_OPTIONS = orjson.OPT_SORT_KEYS | orjson.OPT_STRICT_INTEGER | orjson.OPT_PASSTHROUGH_DATACLASS
_FLOAT_SHAPES = bytes.maketrans(b":[]}.", b",,,,e")
_DIGITS = b"+-0123456789abcdf"  # With those of the hashes, which then pass much faster.
_new_sha256 = hashlib.sha256().copy  # OpenSSL would look the algorithm up each time.


def canonical(payload: object) -> bytes:
    """The payload's RFC 8785 bytes. Raises ValueError outside the subset in which orjson's sorted output is those."""
    body = _encode(payload)
    # Without its digits, a float is a point, an exponent or both between two delimiters. Few bodies need the walk.
    shapes = body.translate(_FLOAT_SHAPES, _DIGITS)
    if shapes.find(b",e,") >= 0 or shapes.find(b",ee,") >= 0 or not body.isascii():
        _check_subset((payload,))
    return body


def checked(part: Sequence[dict[str, Any]]) -> Value:
    """The same part. Raises as `canonical` does."""
    canonical(part)
    return part


def _encode(payload: object) -> bytes:
    try:
        return orjson.dumps(payload, option=_OPTIONS)
    except orjson.JSONEncodeError as error:
        raise ValueError(str(error)) from None


def _check_subset(values: Iterable[Any]) -> None:
    for value in values:
        if (kind := type(value)) in _SCALARS:
            continue
        if kind is dict:
            if not "".join(value).isascii():
                raise ValueError("a key is not ASCII")
            _check_subset(value.values())
        elif kind is list or kind is tuple:
            _check_subset(value)
        elif not isinstance(value, str):
            raise ValueError(f"a receipt cannot hold a {kind.__name__}")


def frame(body: bytes, signature: bytes) -> bytes:
    """The line, with its newline, for a canonical payload and its signature."""
    return b'{"payload":%b,"sig":"%b"}\n' % (body, signature.hex().encode())


def seal(payload: dict[str, Any], key: Ed25519PrivateKey) -> bytes:
    """Sign a payload into a line. Raises ValueError rather than make one that would not verify."""
    body = _bounded(canonical(payload))
    return frame(body, key.sign(body))


def draft(payload: Fields) -> bytes:
    """A receipt's body with a gap for its `prev`, which waits for the signature before it. Raises as `seal` does."""
    payload["prev"] = _GAP
    return _bounded(_encode(payload))


def seal_draft(body: bytes, prev: str | None, sign: Callable[[bytes], bytes]) -> bytes:
    body = body.replace(b"\0", orjson.dumps(prev))
    return frame(body, sign(body))


def _bounded(body: bytes) -> bytes:
    if len(body) + _FRAME_BYTES > MAX_LINE_BYTES:
        raise ValueError(f"a receipt cannot be longer than {MAX_LINE_BYTES} bytes")
    return body


def link(line: bytes) -> str:
    """The `prev` of the receipt after this line. The newline is not hashed."""
    hasher = _new_sha256()
    hasher.update(line[:-1])
    return hasher.hexdigest()


def chain_secret(key: Ed25519PrivateKey, chain: str) -> bytes:
    """Whoever holds it can open digests, but learns nothing of the key."""
    return hmac.digest(key.private_bytes_raw(), b"chain secret " + chain.encode(), "sha256")


def call_salt(secret: bytes, call: str) -> bytes:
    salt = _keyed(secret).copy()
    salt.update(call.encode())
    return salt.finalize()


@lru_cache(maxsize=1)
def _keyed(secret: bytes) -> HMAC:
    return HMAC(secret, SHA256())


def digest(salt: bytes, data: bytes) -> str:
    hasher = _new_sha256()
    hasher.update(salt)
    hasher.update(data)
    return hasher.hexdigest()


def timestamp(epoch_ns: int) -> str:
    """RFC 3339 in UTC, always with six decimals, so that times sort as text."""
    seconds, nanoseconds = divmod(epoch_ns, 1_000_000_000)
    return f"{_whole_seconds(seconds)}.{str(nanoseconds // 1000).zfill(6)}Z"


@lru_cache(maxsize=1)
def _whole_seconds(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))


def outcome_fields(
    call: str,
    check: Mapping[str, Value],
    side_effect: bool | None,
    duration_us: int | None,
    response_digest: str | None,
) -> Fields:
    """Without a word from its provider, what a model call used is null. A tool call uses nothing."""
    used = None if call.startswith(MODEL_CALL) else 0
    return {
        "call": call,
        "checks": [check],
        "side_effect": side_effect,
        "duration_us": duration_us,
        "response_digest": response_digest,
        "input_tokens": used,
        "output_tokens": used,
        "cost_micros": used,
    }
