"""YAML text to a tree that knows its lines.

Scalars stay text until a setting's type says what they are, so `007` is a name and `off` is a word. An alias shares
its anchor's nodes but counts at full size, which bounds the work of whoever walks the tree.

Only libyaml's events are used, so none of YAML 1.1's guesses at types apply.
"""

import re
from collections.abc import Iterator
from typing import Any

import orjson
from msgspec import Struct
from msgspec.structs import replace
from yaml import CBaseLoader, MarkedYAMLError, events
from yaml.reader import ReaderError

from sidecar.policy.fields import Location
from sidecar.settings.errors import Fault

MAX_DEPTH = 32
MAX_VALUES = 500_000
MAX_CHARACTERS = 32 * 2**20
_NULLS = ("", "~", "null", "Null", "NULL")
_QUOTE_GLOBS = 'Put quotes round a pattern that starts with `*`, as in `"*"`.'
_STRAY_CHARACTERS = (
    (r"[^\n#]*\t", "this line holds a tab, which YAML does not allow here. Use spaces."),
    ("```", "this line is a Markdown fence. Remove it."),
)
# What JSON allows and libyaml refuses or changes. `\\` is there so that its second half starts no escape.
_JSON_ONLY = re.compile(r"\\\\|\\u[dD][89abAB]..\\u....|[\x7f-\x9f\u2028\u2029\ufffe\uffff]")


class Node(Struct, frozen=True):
    line: int
    value: "str | list[Node] | dict[str, Node]"
    null: bool = False
    values: int = 1
    characters: int = 0

    def line_of(self, location: Location) -> int:
        """The line of a place, or of the nearest one around it that is written down."""
        children: Any = self.value
        try:
            child: Node = children[location[0]]
            return child.line_of(location[1:])
        except (LookupError, TypeError, AttributeError):
            return self.line


def parse(text: str) -> Node:
    text = _json_as_yaml(text)
    try:
        documents = [node for node in _Composer(text).documents() if not node.null]
    except ReaderError as error:
        line = text.encode().count(b"\n", 0, error.position) + 1
        raise Fault(line, "this line holds a control character. Remove it.") from None
    except MarkedYAMLError as error:
        raise _syntax_fault(error, text) from None
    except UnicodeEncodeError:
        raise Fault(1, "this is not UTF-8.") from None
    if not documents:
        raise Fault(1, "the file holds no settings. `sidecar init` writes a starter file.")
    if len(documents) > 1:
        raise Fault(documents[1].line, "a second YAML document starts here. Remove the `---` above it.")
    return documents[0]


def _json_as_yaml(text: str) -> str:
    """JSON as libyaml needs it, on the same lines: an emoji is one escape there, not two. Other text stays."""
    try:
        orjson.loads(text)
    except orjson.JSONDecodeError:
        return text

    def escape(found: re.Match[str]) -> str:
        character = orjson.loads(f'"{found[0]}"')
        return rf"\U{ord(character):08x}"

    return _JSON_ONLY.sub(escape, text).replace("\t", " ")


def _syntax_fault(error: MarkedYAMLError, text: str) -> Fault:
    # The parser's own words quote the file, so they only choose the message.
    context, mark = error.context or "", error.problem_mark
    assert mark
    if "alias" in context:
        return Fault(mark.line + 1, f"YAML reads `*` as an alias. {_QUOTE_GLOBS}")
    # The parser reads on past a no-break space, and fails lines later.
    if found := re.search(r"^([^\n#]*:| *-?)\xa0", text, re.MULTILINE):
        return Fault(text.count("\n", 0, found.start()) + 1, "this line holds a no-break space. Retype its spaces.")
    for pattern, cause in _STRAY_CHARACTERS:
        for place in filter(None, (mark, error.context_mark)):
            if re.match(pattern, text[place.index - place.column :]):
                return Fault(place.line + 1, cause)
    if "flow node" in context and text[mark.index : mark.index + 1] == ":":
        return Fault(mark.line + 1, 'between brackets, put quotes round a value that starts with `:`, as in `"::1"`.')
    if "unexpected ':'" in f"{error.problem}":
        return Fault(mark.line + 1, "between brackets, put a space after a name's `:`, or quotes round the value.")
    if "anchor" in context:
        return Fault(mark.line + 1, "YAML reads `&` as an anchor, whose name holds only letters, digits and `_-`.")
    if "Unicode character" in f"{error.problem}":
        return Fault(mark.line + 1, "this escape is not a whole character. Write the character itself.")
    if "escape" in f"{error.problem}":
        return Fault(mark.line + 1, "a backslash in double quotes starts an escape. Use single quotes.")
    if error.context_mark and "block" not in context:
        opened = error.context_mark.line + 1
        if "simple key" in context:
            return Fault(opened, "this is not `name: value`. Put a colon and a space after the name.")
        if "quoted" in context:
            return Fault(opened, "a quote that opens here is not closed. Close it.")
        if "flow" in context:
            return Fault(opened, "the brackets here are not complete. Check for a missing comma, `]` or `}`.")
    return Fault(
        mark.line + 1,
        "this is not valid YAML. Check the indentation and the `: ` here and on the line above, "
        "and put quotes round a value that holds `: ` or starts with a symbol.",
    )


class _Composer:
    def __init__(self, text: str) -> None:
        self._events: Iterator[Any] = iter(CBaseLoader(text).get_event, None)
        self._anchors: dict[str, Node] = {}

    def documents(self) -> Iterator[Node]:
        for event in self._events:
            if isinstance(event, events.NodeEvent):
                yield self._node(event, 0)

    def _node(self, event: Any, depth: int) -> Node:
        line = event.start_mark.line + 1
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                raise Fault(line, f"YAML reads `*` as an alias, and no anchor above has this name. {_QUOTE_GLOBS}")
            return replace(self._anchors[event.anchor], line=line)
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            raise Fault(line, "YAML reads `!` as a tag, and settings have none. Remove it, or put the value in quotes.")
        if isinstance(event, events.ScalarEvent):
            null = not event.style and not event.tag and event.value in _NULLS
            node = Node(line, event.value, null, characters=len(event.value))
        else:
            node = self._collection(line, isinstance(event, events.MappingStartEvent), depth)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _collection(self, line: int, is_mapping: bool, depth: int) -> Node:
        if depth >= MAX_DEPTH:
            raise Fault(line, f"this is nested more than {MAX_DEPTH} deep. Check the brackets.")
        children, values, characters = [], 1, 0
        while not isinstance(event := next(self._events), events.CollectionEndEvent):
            children.append(child := self._node(event, depth + 1))
            values, characters = values + child.values, characters + child.characters
            if values > MAX_VALUES or characters > MAX_CHARACTERS:
                limits = f"{MAX_VALUES:,} values or {MAX_CHARACTERS >> 20} MiB"
                raise Fault(child.line, f"with its aliases written out, this passes {limits}. Use fewer.")
        return Node(line, _mapping(children) if is_mapping else children, False, values, characters)


def _mapping(children: list[Node]) -> dict[str, Node]:
    entries: dict[str, Node] = {}
    for key, value in zip(children[::2], children[1::2], strict=True):
        if not isinstance(key.value, str):
            raise Fault(key.line, "a name must be plain text. Fill in any `{{ template }}`, or put it in quotes.")
        if key.value in entries:
            raise Fault(key.line, f"this key is a duplicate of the one on line {entries[key.value].line}. Keep one.")
        entries[key.value] = replace(value, line=key.line)
    if merge := entries.pop("<<", None):
        for source in merge.value if isinstance(merge.value, list) else [merge]:
            if not isinstance(source.value, dict):
                raise Fault(merge.line, "`<<` merges mappings only. Write `<<: *anchor`.")
            entries = source.value | entries
    return entries
