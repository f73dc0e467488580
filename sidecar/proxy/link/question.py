"""What the queue is told of a call: a digest of its exact arguments, and what an approver may see. No I/O."""

import hashlib
import json
from typing import Any

import jiter
import msgspec

from sidecar.policy.facts import ANONYMOUS, Decision
from sidecar.policy.reasons import Reason
from sidecar.protocol.redact import redact
from sidecar.proxy.errors import Refusal
from sidecar.proxy.exchange import Exchange
from sidecar.receipts.approvals import MAX_SHOWN_CHARS, MAX_WHY_CHARS, Escalated, Requester, Shown

_CONTINUATION = ("requestState", "inputResponses")
_FLOAT_GROWTH = 5  # Parsed and written again, 1e15 has 18 characters.
# Two decimals that are one float here can be two amounts to a server, so each is kept as it was written.
_SORTED, _AS_GIVEN = (
    msgspec.json.Encoder(enc_hook=lambda number: msgspec.Raw(bytes(number)), order=order) for order in ("sorted", None)
)


class Question:
    """Raises Refusal for a call that nobody could judge whole."""

    def __init__(self, exchange: Exchange, decision: Decision) -> None:
        caller, body = exchange.caller, exchange.request.body
        assert caller and exchange.server and exchange.tool and isinstance(body, bytes)
        assert not exchange.dropped, "An approver must see every argument."
        if exchange.arguments is None:
            raise Refusal(Reason.APPROVAL_NO_ARGUMENTS)
        self._parsed = _parts(exchange.message.params)
        for part in self._parsed:  # What is too large is not worth a second parse.
            _bounded(msgspec.json.encode(part).decode(), _FLOAT_GROWTH)
        exact = jiter.from_json(body, float_mode="lossless-float")
        self._exact = _parts(exact["params"] if exchange.via == "proxy" else exact)
        arguments, continuation = (_bounded(_SORTED.encode(part).decode()).encode() for part in self._exact)
        # Anonymous callers differ only in what they show the server.
        credential = exchange.request.fields.get(b"authorization", b"") if caller is ANONYMOUS else b""
        self.arguments_digest = hashlib.sha256(arguments + b"\n" + credential).digest()
        digest = hashlib.sha256(self.arguments_digest + continuation).hexdigest()
        requester = Requester(caller.key, caller.issuer, caller.subject, caller.client)
        self.call = Escalated(requester, decision.agent, exchange.server, exchange.tool, digest)
        self._why = decision.message.removesuffix(decision.reason.advice).strip() or decision.message

    def shown(self) -> Shown:
        arguments, continuation = map(_text, self._parsed, self._exact)
        return Shown(self._why[:MAX_WHY_CHARS], arguments, continuation if self._exact[1] else None)


def _parts(params: dict[str, Any]) -> tuple[Any, Any]:
    return params.get("arguments") or {}, {name: params[name] for name in _CONTINUATION if name in params}


def _text(parsed: Any, exact: Any) -> str:
    text = _AS_GIVEN.encode(_with_exact_numbers(redact(parsed), exact)).decode()
    if not text.isprintable():  # What is invisible, or turns text round, is spelt out.
        text = "".join(char if char.isprintable() else json.dumps(char)[1:-1] for char in text)
    return _bounded(text)


def _with_exact_numbers(redacted: Any, exact: Any) -> Any:
    if type(redacted) is dict:
        return dict(zip(redacted, map(_with_exact_numbers, redacted.values(), exact.values()), strict=True))
    if type(redacted) is list:
        return list(map(_with_exact_numbers, redacted, exact))
    return exact if type(redacted) is float else redacted


def _bounded(text: str, slack: int = 1) -> str:
    if len(text) > MAX_SHOWN_CHARS * slack:
        raise Refusal(Reason.APPROVAL_TOO_LARGE, f"The arguments are past the limit of {MAX_SHOWN_CHARS} characters.")
    return text
