"""Reads a request body only if every server would read the same thing from it.

Servers disagree about duplicate keys, keys in another case, character sets, lone surrogates, NaN, large numbers and
`__proto__`. A body that leaves room for any of these is refused, so the call that is judged is the call that runs.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import parse_qsl

import jiter
import msgspec
from msgspec import Struct

TOOL_CALL = "tools/call"
MAX_NAME_CHARS = 256
MAX_BATCH = 1000
MAX_SAFE_INTEGER = 2**53 - 1

RequestId = str | int

_ENVELOPE_KEYS = frozenset({"jsonrpc", "id", "method", "params", "result", "error"})
_PARAMS_KEYS = frozenset({"name", "arguments", "_meta", "taskId", "requestState", "inputResponses", "notifications"})
# The methods that the sidecar acts on, so that no other spelling of one may pass.
TASK_METHODS = frozenset({"tasks/get", "tasks/result", "tasks/update", "tasks/cancel"})
_WATCHED_METHODS = TASK_METHODS | {TOOL_CALL, "tools/list", "tasks/list", "subscriptions/listen"}
_JSON_TYPE = re.compile(rb'application/([\w.-]+\+)?json\s*(;\s*charset=("utf-?8"|utf-?8)\s*)?;?', re.IGNORECASE)
_FORM_TYPE = re.compile(rb'application/x-www-form-urlencoded\s*(;\s*charset=("utf-?8"|utf-?8))?', re.IGNORECASE)
# Printable ASCII without "{", so that no JSON reader finds an object in it.
_FORM = re.compile(rb"[ -z|}~]*\r?\n?")
_NUMBER_SHAPES = bytes.maketrans(b"123456789+E", b"0000000000e")


class Ambiguous(ValueError):
    """A server could read this request differently. The text is for the caller alone: it may quote the body."""


class Encoded(Ambiguous):
    """The body is not plain JSON in UTF-8."""


class Message(Struct, frozen=True, gc=False):
    """One JSON-RPC message. A response, or a batch, has no method."""

    method: str | None = None
    id: RequestId | None = None
    params: dict[str, Any] = {}
    tool: str | None = None
    """Set on a tool call, and only there."""
    batch: "tuple[Message, ...]" = ()
    is_answer: bool = False

    @property
    def awaits_answer(self) -> bool:
        return self.method is not None and self.id is not None


NO_MESSAGE = Message()


class InvalidCall(Ambiguous):
    """A tool call whose id is clear, and whose name or arguments are not."""

    def __init__(self, cause: str, message: Message) -> None:
        super().__init__(cause)
        self.message = message


def fold(key: str) -> str:
    """What a forgiving reader takes a key for: blind to case, and ending at a NUL."""
    return key.partition("\0")[0].upper().casefold().replace("\u0307", "")


def has_like_keys(value: Mapping[str, Any] | list[Any]) -> bool:
    """Whether two keys of one object fold alike, at any depth."""
    pending: list[Any] = [value]
    checked: set[tuple[str, ...]] = set()
    for container in pending:
        if type(container) is not list:
            # The rows of a table have the same keys, and are folded once.
            if len(container) > 1 and (keys := tuple(container)) not in checked:
                if len(set(map(fold, keys))) < len(keys):
                    return True
                checked.add(keys)
            container = container.values()
        for item in container:
            if (type(item) is dict or type(item) is list) and item:
                pending.append(item)
    return False


def check_json_type(content_type: bytes | None) -> None:
    if content_type not in (b"application/json", None) and not _JSON_TYPE.fullmatch(content_type or b""):
        raise Encoded("The body has another content type or character set.")


def parse_json(body: bytes) -> Any:
    try:
        return jiter.from_json(body, allow_inf_nan=False, catch_duplicate_keys=True, cache_mode="keys")
    except ValueError as error:
        if str(error).startswith("recursion limit"):
            raise Ambiguous("The body is nested past the limit of 200 levels.") from None
        raise Ambiguous(f"The body is not strict JSON in UTF-8 without a BOM: {str(error)[:200]}.") from None


def named_tasks(message: Message) -> list[Any]:
    """The ids of the tasks that a request asks about."""
    if message.method in TASK_METHODS:
        return [message.params.get("taskId")]
    wanted = message.params.get("notifications") if message.method == "subscriptions/listen" else None
    if type(wanted) is not dict:
        return [task for item in message.batch for task in named_tasks(item)]
    lists = (value for key, value in wanted.items() if fold(key) == "taskids" and value is not None)
    return [task for value in lists for task in (value if type(value) is list else [value])]


def message_of(value: Any, text: bytes) -> Message:
    """`text` is the JSON in which a number that `overflows` is looked for."""
    if not isinstance(value, list):
        message = _message(value)
        if message.tool is not None and overflows(text):
            raise InvalidCall("A number is too large for a double.", Message(message.method, message.id))
        return message
    if len(value) > MAX_BATCH:
        raise Ambiguous(f"The batch is past the limit of {MAX_BATCH} messages.")
    for item in value:
        if type(item) is dict and (method := item.get("method")) in (TOOL_CALL, "tasks/list", *TASK_METHODS):
            raise Ambiguous(f"A batch cannot hold `{method}`; send it on its own.")
    return Message(batch=tuple(map(_message, value)))


def overflows(body: bytes) -> bool:
    """Whether a number such as 1e999 is there, which is infinity to us and null to the Python SDK 1."""
    # Only a long exponent or very many digits can make one, so most bodies need no second reading.
    shapes = body.translate(_NUMBER_SHAPES)
    if shapes.find(b"0e000") >= 0 or shapes.find(b"0" * 200) >= 0:
        try:
            msgspec.json.decode(body)
        except msgspec.DecodeError:
            return True
    return False


def is_form(content_type: bytes | None) -> bool:
    return content_type is not None and _FORM_TYPE.fullmatch(content_type) is not None


def check_plain(body: bytes, content_type: bytes | None) -> None:
    """Accept a form or JSON in which no server could find JSON-RPC."""
    keys: Iterable[str]
    if is_form(content_type) and _FORM.fullmatch(body):
        keys = (name.strip("[ ").partition("]")[0].partition("[")[0] for name, _ in parse_qsl(body.decode(), True))
    else:
        check_json_type(content_type)
        value = parse_json(body)
        keys = (key for item in (value if isinstance(value, list) else [value]) if type(item) is dict for key in item)
    if any(fold(key) in ("jsonrpc", "method") for key in keys):
        raise Ambiguous("This path does not carry JSON-RPC, so `jsonrpc` and `method` cannot be keys.")


def check_name(name: object, what: str) -> str:
    """Accept a name that a caller chose, and that goes into receipts."""
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_CHARS:
        raise Ambiguous(f"{what} must be a string of 1 to {MAX_NAME_CHARS} characters.")
    if not name.isprintable() or name != name.strip():
        raise Ambiguous(f"{what} cannot hold control characters, or start or end with a space.")
    return name


def check_keys(mapping: dict[str, Any], known: frozenset[str]) -> None:
    if not known.issuperset(mapping):
        folded = set(map(fold, mapping.keys() - known))
        for real in known:
            if real.lower() in folded:
                raise Ambiguous(f"A key is another spelling of `{real}`.")


def _message(value: Any) -> Message:
    if type(value) is not dict:
        raise Ambiguous("A JSON-RPC message must be an object.")
    check_keys(value, _ENVELOPE_KEYS)
    request_id = value.get("id")
    if not (type(request_id) is str or (type(request_id) is int and abs(request_id) <= MAX_SAFE_INTEGER)):
        request_id = None
    if "method" not in value:
        return Message(id=request_id, is_answer="jsonrpc" in value)
    method, params = value["method"], value.get("params")
    if type(method) is not str:
        raise Ambiguous("`method` must be a string.")
    if method not in _WATCHED_METHODS:
        if (meant := fold(method).strip()) in _WATCHED_METHODS:
            raise Ambiguous(f"`method` is another spelling of `{meant}`.")
        return Message(method, request_id, params if type(params) is dict else {})

    params = {} if params is None else params
    if type(params) is not dict:
        raise Ambiguous("`params` must be an object.")
    check_keys(params, _PARAMS_KEYS)
    if request_id is None or len(str(request_id)) > MAX_NAME_CHARS:
        raise Ambiguous(f"`id` must be a string of up to {MAX_NAME_CHARS} characters, or an integer below 2^53.")
    if method != TOOL_CALL:
        return Message(method, request_id, params)
    try:
        check_arguments(params)
        return Message(method, request_id, params, check_name(params.get("name"), "The tool's `name`"))
    except Ambiguous as error:
        raise InvalidCall(str(error), Message(method, request_id)) from None


def check_arguments(params: dict[str, Any]) -> None:
    if not ((arguments := params.get("arguments")) is None or type(arguments) is dict):
        raise Ambiguous("`arguments` must be an object.")
    if arguments and "__proto__" in arguments:  # The TypeScript SDK drops it.
        raise Ambiguous("An argument cannot be named `__proto__`.")
