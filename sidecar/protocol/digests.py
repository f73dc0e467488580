"""Tells whether a call that comes again has the same arguments."""

import hashlib

import msgspec
from msgspec import Raw, Struct

from sidecar.protocol.piecewise import PIECE_BYTES
from sidecar.protocol.strict import parse_json


class _Params(Struct):
    arguments: Raw = Raw(b"null")


class _Asked(_Params):
    """A tool call, or a question to the decision endpoint, which has no `params`."""

    params: _Params | None = None


_decode = msgspec.json.Decoder(_Asked).decode


def digest_of_arguments(body: bytes) -> bytes:
    """The order of keys and the spacing count only in large arguments, since sorting those would stall other calls."""
    asked = _decode(body)
    text: Raw | bytes = (asked.params or asked).arguments
    if len(text) <= PIECE_BYTES:
        text = msgspec.json.encode(parse_json(bytes(text)) or {}, order="sorted")
    return hashlib.sha256(text).digest()
