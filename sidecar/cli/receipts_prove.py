"""`sidecar receipts prove`: show that a body is the one behind a receipt."""

import re
from pathlib import Path
from typing import Any, BinaryIO

import click
import orjson

from sidecar.cli.options import NAME, from_option, json_option, tenant_option
from sidecar.cli.output import Failed, echo, echo_json
from sidecar.cli.remote import connect
from sidecar.cli.sources import local_lines
from sidecar.receipts import state
from sidecar.receipts.checks import check_signed
from sidecar.receipts.format import call_salt, chain_secret, digest
from sidecar.receipts.shipping import ReceiptInfo, Salt


def _receipt(value: str) -> tuple[str, int]:
    if not (found := re.fullmatch(r"(.+):([0-9]{1,16})", value)):
        raise click.BadParameter("a receipt's id is CHAIN:SEQ, as `sidecar receipts` and `X-Receipt-Id` give it.")
    return NAME(found[1]) or "", int(found[2])


def _salt(value: str) -> bytes:
    if not re.fullmatch(r"[0-9a-fA-F]{64}", value):
        raise click.BadParameter("a salt is 64 hex digits.")
    return bytes.fromhex(value)


receipt_argument = click.argument("receipt", type=_receipt)


@click.command("prove")
@receipt_argument
@click.argument("body", type=click.File("rb"))
@click.option("--salt", type=_salt, metavar="HEX", help="The call's salt, which an export does not hold.")
@from_option
@tenant_option
@json_option
def command(
    receipt: tuple[str, int], body: BinaryIO, salt: bytes | None, source: Path | None, tenant: str | None, as_json: bool
) -> None:
    """Show that a body is the one behind a receipt: a decision's request, or an outcome's reply.

    BODY is a file, or - for stdin. It never leaves this machine. Exits with 0 if it matches, 1 if it does not, and 2
    if that could not be checked.

    \b
    Examples:
      sidecar receipts prove CHAIN:SEQ request.json
      sidecar receipts prove CHAIN:SEQ request.json --from .sidecar
    """
    chain, seq = receipt
    if source is None:
        with connect(tenant) as remote:
            path = f"chains/{chain}/receipts/{seq}"
            payload = orjson.loads(remote.call("GET", path, ReceiptInfo).line)["payload"]
            salt = salt or bytes.fromhex(remote.call("GET", f"{path}/salt", Salt).salt)
    else:
        payload, salt = _from_folder(source, tenant, chain, seq, salt)
    part = "reply" if payload["type"] == "outcome" else "request"
    if not (expected := payload.get("response_digest" if part == "reply" else "request_digest")):
        raise Failed(f"The receipt {chain}:{seq} holds no digest of a body.")

    data = body.read()
    # An editor may have added to either end.
    bare = data.removeprefix(b"\xef\xbb\xbf").rstrip(b"\r\n")
    matched = next((form for form in (data, bare) if digest(salt, form) == expected), None)
    if as_json:
        found = {"matches": matched is not None, "exact": matched == data, "part": part, "digest": expected}
        echo_json({"receipt": f"{chain}:{seq}", **found, "salt": salt.hex()})
    elif matched is None:
        echo(f"NO MATCH: this is not the {part} behind {chain}:{seq}. Every byte counts, spaces included.")
    else:
        note = "" if matched == data else ", without the file's byte order mark or last newline"
        echo(f"Match: this is the {part} behind {chain}:{seq}{note}.", f"  salt    {salt.hex()}")
        echo(f"  digest  {expected}")
    raise SystemExit(1 if matched is None else 0)


def _from_folder(
    source: Path, tenant: str | None, chain: str, seq: int, salt: bytes | None
) -> tuple[dict[str, Any], bytes]:
    with local_lines(source, tenant, seq) as lines:
        for line in lines:
            if b'"seq":%d,' % seq in line and (payload := orjson.loads(line)["payload"])["chain"] == chain:
                break
        else:
            raise Failed(f"{source} has no receipt {chain}:{seq}. It may have been trimmed or pruned.")
        if salt is not None:
            return payload, salt
        if not (source / state.SIGNING_KEY).exists():
            raise Failed(f"{source} has no {state.SIGNING_KEY}, from which salts come. Give the call's with --salt.")
        if not (key := state.read_private_key(source / state.SIGNING_KEY)):
            raise Failed(f"{source / state.SIGNING_KEY} is not an Ed25519 private key.")
        check_signed(line, key.public_key())
    return payload, call_salt(chain_secret(key, chain), str(payload.get("call", "")))
