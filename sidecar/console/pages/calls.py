"""Finding calls, and one call with its proofs."""

import re
from typing import Any

import orjson
from aiohttp import web
from msgspec import Struct

from sidecar.collector.errors import Failure
from sidecar.collector.search import Browsing
from sidecar.console.visit import TENANT, Pages, Visit, download, typed
from sidecar.policy.fields import Name
from sidecar.policy.reasons import Reason
from sidecar.receipts.checks import CannotCheck, NotIntact, check_signed, named_key
from sidecar.receipts.note import parse_proof_file, verify_proof
from sidecar.receipts.shipping import ChainInfo, Code, Number, ReceiptInfo

pages = Pages()
_ONE = TENANT + "/calls/{chain}:{seq}"
_PAGE = 50
_SHOWN_BYTES = 64 * 2**10


class Proved(Struct, frozen=True):
    """A receipt, and either the size of the checkpoint that holds it or why that could not be shown."""

    id: str
    index: int
    payload: dict[str, Any]
    is_long: bool
    size: int | None = None
    problem: str | None = None


@pages.get(TENANT + "/calls")
async def search(visit: Visit) -> web.Response:
    wanted = {name: value for name, value in visit.query.items() if name in Browsing.__struct_fields__}
    if text := wanted.pop("text", "").strip():
        if re.fullmatch(r"[0-9a-f]{32}:[0-9]{1,15}", text):
            return visit.go(f"calls/{text}")
        wanted["text"] = text
    # A browser's field for a time has no zone, and leaves out the seconds if they are zero.
    times = {n: re.sub(r"(T\d\d:\d\d)\Z", r"\1:00", wanted[n]) + "Z" for n in ("since", "until") if n in wanted}
    try:
        query = typed(wanted | times | {"limit": _PAGE}, Browsing, "The filter")
    except Failure as failure:
        return visit.show("calls.html", failure, page=None, filters=wanted)
    wanted.pop("cursor", None)
    return visit.show("calls.html", page=await visit.collector.search.find(visit.tenant, query), filters=wanted)


@pages.get(_ONE + "/proof")
async def proof(visit: Visit) -> web.Response:
    chain, seq = _named(visit)
    found = await visit.collector.search.receipt(visit.tenant, chain, seq)
    return download(f"{chain}-{seq}.tlog-proof", await _proof_file(visit, found))


@pages.get(_ONE)
async def call(visit: Visit) -> web.Response:
    (name, seq), search = _named(visit), visit.collector.search
    asked = await search.receipt(visit.tenant, name, seq)
    chain, found = await visit.collector.chains.one(visit.tenant, name), asked.call
    receipts = {seq: asked}
    for other in filter(None, (found.receipt, found.outcome_receipt) if found else ()):
        try:
            at = int(other.rpartition(":")[2])
            receipts[at] = receipts.get(at) or await search.receipt(visit.tenant, name, at)
        except Failure as failure:
            if failure.code != Code.PRUNED:
                raise
    proved = [await _prove(visit, chain, at, receipts[at]) for at in sorted(receipts)]
    payloads = {receipt.id: receipt.payload for receipt in proved}
    decision = payloads.get(found.receipt, {}) if found else {}
    outcome = payloads.get(found.outcome_receipt or "", {}) if found else {}
    return visit.show(
        "call.html",
        call=found,
        chain=chain,
        receipts=proved,
        decision=decision,
        outcome=outcome,
        checks=_checks(decision) + _checks(outcome),
        advice=next((reason.advice for reason in Reason if found and reason == found.reason), None),
    )


def _checks(payload: dict[str, Any]) -> list[dict[str, Any]]:
    """A signed receipt may hold anything there."""
    checks = payload.get("checks")
    return [check for check in checks if isinstance(check, dict)] if isinstance(checks, list) else []


def _named(visit: Visit) -> tuple[str, int]:
    return typed(visit.path["chain"], Name, "The chain"), typed(visit.path["seq"], Number, "The receipt's number")


async def _proof_file(visit: Visit, receipt: ReceiptInfo) -> bytes:
    return await visit.collector.proofs.proof_file(visit.tenant, receipt.index, receipt.line.encode())


async def _prove(visit: Visit, chain: ChainInfo, seq: int, receipt: ReceiptInfo) -> Proved:
    """Check the stored line's signature, and the very file that a download would give."""
    line = receipt.line.encode()
    shown = f"{chain.chain}:{seq}", receipt.index, orjson.loads(line)["payload"], len(line) > _SHOWN_BYTES
    try:
        check_signed(line, named_key(chain.public_key))
        log_key = visit.collector.store.signer(visit.tenant).verifier
        checkpoint = verify_proof(parse_proof_file(await _proof_file(visit, receipt)), line, log_key)
        return Proved(*shown, size=checkpoint.size)
    except NotIntact as error:
        return Proved(*shown, problem=error.problem)
    except (CannotCheck, ValueError, Failure) as error:
        return Proved(*shown, problem=str(error))
