"""What became of a call, read from the server's messages. Nothing that was not seen is assumed."""

import json
from enum import StrEnum
from typing import Any

import msgspec
from msgspec import Raw, Struct


class Outcome(StrEnum):
    RESULT = "result"
    TOOL_ERROR = "tool_error"
    RPC_ERROR = "rpc_error"
    HTTP_ERROR = "http_error"
    PROVIDER_ERROR = "provider_error"
    TASK_FAILED = "task_failed"
    UNREACHABLE = "unreachable"
    NOT_FORWARDED = "not_forwarded"
    INPUT_REQUIRED = "input_required"
    TASK = "task"
    RESUMABLE = "resumable"
    TIMEOUT = "timeout"
    CUT = "cut"
    UNANSWERED = "unanswered"
    TOO_LARGE = "too_large"
    CANCELLED = "cancelled"
    EXPIRED = "expired"
    CLIENT_LEFT = "client_left"
    SIDECAR_STOPPED = "sidecar_stopped"


# The check's result and the side effect. Any other outcome is UNKNOWN, with a side effect of null.
_MEANINGS: dict[Outcome, tuple[str, bool | None]] = {
    Outcome.RESULT: ("PASS", True),
    Outcome.TOOL_ERROR: ("FAIL", True),
    Outcome.RPC_ERROR: ("FAIL", None),
    Outcome.HTTP_ERROR: ("FAIL", None),
    Outcome.PROVIDER_ERROR: ("FAIL", None),
    Outcome.TASK_FAILED: ("FAIL", None),
    Outcome.UNREACHABLE: ("FAIL", False),
    Outcome.NOT_FORWARDED: ("FAIL", False),
    Outcome.INPUT_REQUIRED: ("PENDING", None),
    Outcome.TASK: ("PENDING", None),
    Outcome.RESUMABLE: ("PENDING", None),
}


def meaning(outcome: Outcome) -> tuple[str, bool | None]:
    return _MEANINGS.get(outcome, ("UNKNOWN", None))


class Tokens(Struct, frozen=True):
    """As a model's reply reported them, or None."""

    input: int | None = None
    output: int | None = None
    cached: int | None = None
    cache_write: int | None = None
    input_includes_cached: bool = False


class Observation(Struct, frozen=True, gc=False):
    outcome: Outcome
    data: bytes | None = None
    """The bytes that the outcome was read from."""
    code: int | None = None
    handle: Any = None
    """A task's id, or the state that the next round must bring back."""
    tokens: Tokens | None = None
    cost_micros: int | None = None


class _Error(Struct):
    code: Any = None


class Result(Struct, rename="camel", gc=False):
    """A result, or the state of a task. Raw fields are empty when absent, and are read only if they matter."""

    is_error: Any = None
    result_type: Any = None
    request_state: Any = None
    task: Any = None
    task_id: Any = None
    status: Any = None
    content: Raw = Raw()
    result: Raw = Raw()
    error: Raw = Raw()
    tools: Raw = Raw()
    tasks: Raw = Raw()


class Envelope(Struct, gc=False):
    """The little that is read of a message. The decoder skips the rest without building it."""

    id: str | float | None = None
    method: str | None = None
    params: Raw = Raw()
    result: Result | None = None
    error: _Error | None = None


_decode = msgspec.json.Decoder(Envelope | list[Envelope]).decode
_decode_result = msgspec.json.Decoder(Result).decode
_decode_error = msgspec.json.Decoder(_Error).decode


def read_messages(data: bytes) -> list[Envelope]:
    """The message, or those of a batch. Empty if the data is not JSON-RPC."""
    try:
        try:
            found = _decode(data)
        except ValueError:
            found = _decode(as_clients_read(data))
    except (ValueError, RecursionError):
        return []
    return found if isinstance(found, list) else [found]


def as_clients_read(data: bytes) -> bytes:
    """Strict JSON for what servers really send and clients accept: NaN, or a string cut within an emoji."""
    value = json.loads(data.decode("utf-8-sig", "replace"), parse_constant=lambda _: None)
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode(errors="replace")


def answer_to(request_id: str | int | None, message: Envelope, data: bytes, status: int) -> Observation | None:
    """What a message says of the request on whose reply it came. An error without an id is about that request."""
    if message.method is None and (message.id == request_id or (message.id is None and message.error)):
        answer = answer_in(message, data)
        if answer and (status < 300 or (answer.outcome is Outcome.RPC_ERROR and message.id is not None)):
            return answer
    return None


def answer_in(message: Envelope, data: bytes) -> Observation | None:
    """What a response says of the call that it answers."""
    if message.error is not None:
        return _failure(message.error, data)
    if (result := message.result) is None:
        return None
    if result.result_type == "input_required":
        return Observation(Outcome.INPUT_REQUIRED, data, handle=result.request_state)
    # The tasks extension, and then revision 2025-11-25.
    task = result.task_id if result.result_type == "task" else type(result.task) is dict and result.task.get("taskId")
    if type(task) is str:
        return Observation(Outcome.TASK, data, handle=task)
    return _finished(result, data)


def task_news(message: Envelope, data: bytes) -> tuple[str, Observation | None] | None:
    """The task whose state a message reports, and its outcome if it has one."""
    try:
        notified = message.method in ("notifications/tasks", "notifications/tasks/status")
        state = _decode_result(message.params) if notified else message.result
        if state is None or type(state.task_id) is not str or state.content:
            return None
        seen = None
        if state.status == "completed" and state.result:
            # In 2025-11-25 no result comes with the state, and only `tasks/result` tells.
            seen = _finished(_decode_result(state.result), data)
        elif state.status == "failed":
            seen = _failure(_decode_error(state.error), data) if state.error else Observation(Outcome.TASK_FAILED, data)
        elif state.status == "cancelled":
            seen = Observation(Outcome.CANCELLED, data)
    except ValueError:
        return None
    return state.task_id, seen


def _finished(result: Result, data: bytes) -> Observation:
    return Observation(Outcome.TOOL_ERROR if result.is_error else Outcome.RESULT, data)


def _failure(error: _Error, data: bytes) -> Observation:
    code = error.code
    return Observation(Outcome.RPC_ERROR, data, code if type(code) is int and abs(code) < 2**31 else None)
