import hashlib
import json

import pytest
import rfc8785
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import load_pem_public_key
from hypothesis import given, settings
from hypothesis import strategies as st

from sidecar.receipts.format import MAX_LINE_BYTES, canonical, checked, digest, draft, seal, seal_draft, timestamp
from sidecar.receipts.signer import fast_signer
from sidecar.receipts.verifier import verify_path
from tests.receipts.chains import KEY, VECTOR, lines

KEYS = st.text(st.characters(max_codepoint=127), max_size=6)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**53) + 1, 2**53 - 1) | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(st.dictionaries(KEYS, VALUES, max_size=4))
def test_canonical_bytes_are_rfc_8785(payload):
    assert canonical(payload) == rfc8785.dumps(payload)


def test_every_character_is_escaped_as_rfc_8785_says():
    payload = {"text": "".join(map(chr, [*range(0xD800), *range(0xE000, 0x10100), 0x10FFFF]))}
    assert canonical(payload) == rfc8785.dumps(payload)


@pytest.mark.parametrize(
    "value", [1.0, 1e16, -1.5e-7, 2**53, -(2**53), {"é": 1}, {1: 1}, "\ud800", b"", [{"a": [0.5]}]]
)
def test_values_outside_the_subset_are_refused(value):
    with pytest.raises(ValueError):
        canonical({"value": value})


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(st.floats(allow_nan=False, allow_infinity=False))
def test_a_float_is_refused_wherever_it_stands(number):
    for value in (number, [number], [number, 1], [1, number], {"a": number, "b": 1}):
        with pytest.raises(ValueError, match="float"):
            canonical({"value": value})
        with pytest.raises(ValueError, match="float"):
            checked([{"score": value}])


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(st.binary(min_size=32, max_size=32), st.text(), st.sampled_from([None, "0a" * 32]))
def test_a_draft_is_sealed_into_the_very_line_that_openssl_signs(seed, text, prev):
    key, payload = Ed25519PrivateKey.from_private_bytes(seed), {"a": f"\0{text}", "z": text}
    assert seal_draft(draft(dict(payload)), prev, fast_signer(key)) == seal(payload | {"prev": prev}, key)


def test_a_line_that_the_verifier_would_not_read_is_never_made():
    with pytest.raises(ValueError, match="longer than"):
        seal({"text": "x" * MAX_LINE_BYTES}, KEY)


def test_times_always_have_six_decimals():
    assert timestamp(0) == "1970-01-01T00:00:00.000000Z"
    assert timestamp(1_767_225_599_000_042_999) == "2025-12-31T23:59:59.000042Z"


def test_digest_is_sha256_of_salt_then_data():
    assert digest(b"salt", b"data") == hashlib.sha256(b"saltdata").hexdigest()


def test_committed_vector_verifies_and_is_reproduced():
    assert verify_path(VECTOR, VECTOR / "public.pem", require_closed=True).receipts == 5
    assert [seal(json.loads(line)["payload"], KEY) for line in lines(VECTOR)] == lines(VECTOR)


def test_committed_vector_verifies_without_our_code():
    key, prev = load_pem_public_key((VECTOR / "public.pem").read_bytes()), None
    for seq, line in enumerate(lines(VECTOR)):
        receipt = json.loads(line)
        key.verify(bytes.fromhex(receipt["sig"]), rfc8785.dumps(receipt["payload"]))
        assert rfc8785.dumps(receipt) + b"\n" == line
        assert (receipt["payload"]["seq"], receipt["payload"]["prev"]) == (seq, prev)
        prev = hashlib.sha256(line.rstrip(b"\n")).hexdigest()
    assert seq == 4
