"""The two ways in which a request's body is read."""

from unittest.mock import patch

from sidecar.protocol import piecewise
from sidecar.protocol.strict import Ambiguous, has_like_keys, message_of, overflows, parse_json


def parse_message(body):
    return message_of(parse_json(body), body)


def in_pieces(body, size, drops=()):
    pieces = piecewise.Pieces(("params", "arguments"), drops, folds=True)
    with patch.object(piecewise, "PIECE_BYTES", size):
        list(pieces.read(body))
    return pieces


def compare_with_pieces(body, size, drops=()):
    """Assert that pieces of this size give what one parse gives. Return them, or None if both refuse the body."""
    try:
        whole = parse_json(body)
    except Ambiguous:
        try:
            in_pieces(body, size, drops)
        except Ambiguous:
            return None
        raise AssertionError(f"Only pieces of {size} bytes accept {body}") from None
    pieces = in_pieces(body, size, drops)
    params = whole.get("params") if type(whole) is dict else None
    arguments = params.get("arguments") if type(params) is dict else None
    assert pieces.like_keys == has_like_keys([arguments]), body
    assert bool(pieces.overflowing) == overflows(body), body
    for name in pieces.dropped:
        assert type(arguments[name]) in drops
        arguments[name] = None
    assert repr(pieces.value) == repr(whole), body  # This tells 1 from 1.0 and true, and sees the order of keys.
    return pieces
