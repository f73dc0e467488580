"""Model calls in OpenAI's and Anthropic's formats: which model is asked, and what the reply says it used."""

from typing import Any

import msgspec
from msgspec import Struct

from sidecar.protocol.outcome import Observation, Outcome, Tokens, as_clients_read
from sidecar.protocol.sse import EventReader
from sidecar.protocol.strict import Ambiguous, check_keys, check_name, fold

GOVERNED = ("/chat/completions", "/responses", "/embeddings", "/messages")
LISTING = "/models"

# Routers read these as further models to try, which no allowlist would have seen.
_OTHER_MODELS = frozenset({"models", "fallbacks"})
# The usage and the end of a stream are within so many events of its two ends.
_END_EVENTS = 8
_LAST_TYPES = ("message_stop", "response.completed", "response.incomplete")
_UNFINISHED = ("queued", "in_progress")
# Anthropic bills these among `iterations`, and leaves them out of the totals.
_BILLED_APART = ("compaction", "advisor_message")


def model_in(value: Any) -> str:
    if type(value) is not dict:
        raise Ambiguous("The body must be an object.")
    check_keys(value, frozenset({"model", "tools"}))
    if any(value[key] and fold(key) in _OTHER_MODELS for key in value):
        raise Ambiguous("A call names one model, so it cannot have `models` or `fallbacks`.")
    model, tools = check_name(value.get("model"), "`model`"), value.get("tools")
    for tool in tools if type(tools) is list else ():
        if type(tool) is dict and any(tool[key] not in (None, model) for key in tool if fold(key) == "model"):
            raise Ambiguous("A call names one model, so none of its `tools` can name another.")
    return model


class _Part(Struct):
    """A whole reply, one event, or the message or response that an event carries."""

    type: Any = None
    status: Any = None
    error: Any = None
    usage: Any = None
    message: "_Part | str | None" = None
    response: "_Part | str | None" = None


_decode = msgspec.json.Decoder(_Part).decode


def read_reply(body: bytes, status: int, is_event_stream: bool) -> Observation:
    """What a reply says, whether or not it came whole. Of a stream only the ends are read, however long it is."""
    if status >= 300:
        return Observation(Outcome.HTTP_ERROR, body)
    failed, finished, usage = False, False, dict[str, Any]()
    for data in _ends(body) if is_event_stream else (body,):
        if data.strip() == b"[DONE]":
            finished = True
        elif (part := _read(data)) is not None:
            inner = next((found for found in (part.response, part.message) if isinstance(found, _Part)), part)
            if type(inner.usage) is dict and inner.status not in _UNFINISHED:
                # Anthropic's first event has the input, and only a placeholder for the output.
                provisional = "output_tokens" if part.type == "message_start" else None
                usage |= {name: used for name, used in inner.usage.items() if used is not None and name != provisional}
            failed |= bool(inner.error) or part.type in ("error", "response.failed")
            finished |= part.type in _LAST_TYPES if is_event_stream else part.status not in _UNFINISHED
    outcome = Outcome.PROVIDER_ERROR if failed else Outcome.RESULT if finished else Outcome.UNANSWERED
    return Observation(outcome, body, tokens=_tokens(usage))


def _read(data: bytes) -> _Part | None:
    try:
        try:
            return _decode(data)
        except ValueError:
            return _decode(as_clients_read(data))
    except (ValueError, RecursionError):
        return None


def _ends(stream: bytes) -> list[bytes]:
    """The data of the first events and of the last. A window's first event may be a fragment, so it needs one more."""
    size = 2048
    while len(last := _events(stream[-size:])) <= _END_EVENTS and size < len(stream):
        size *= 8
    return _events(stream[:8192])[:_END_EVENTS] + last[-_END_EVENTS:]


def _events(piece: bytes) -> list[bytes]:
    return [event.data for event in EventReader(len(piece)).feed(piece) if event.data]


def _tokens(usage: dict[str, Any]) -> Tokens:
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    rounds = usage["iterations"] if type(usage.get("iterations")) is list else ()
    apart = [each for each in rounds if type(each) is dict and each.get("type") in _BILLED_APART]
    counts = (details if type(details) is dict else {}) | usage

    def total(*names: str) -> int | None:
        found = _count(counts, names)
        return None if found is None else min(found + sum(_count(each, names) or 0 for each in apart), 2**53 - 1)

    return Tokens(
        input=total("prompt_tokens", "input_tokens"),
        output=total("completion_tokens", "output_tokens"),
        cached=total("cached_tokens", "cache_read_input_tokens"),
        cache_write=total("cache_write_tokens", "cache_creation_input_tokens"),
        input_includes_cached="prompt_tokens" in usage or type(details) is dict,
    )


def _count(counts: dict[str, Any], names: tuple[str, ...]) -> int | None:
    return next((value for value in map(counts.get, names) if type(value) is int and 0 <= value < 2**40), None)
