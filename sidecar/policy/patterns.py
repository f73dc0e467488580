"""Case-sensitive globs over names and tools."""

import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

SEPARATOR = "__"

_WILDCARD = re.compile(r"[*?[]")


def is_glob(pattern: str) -> bool:
    return "*" in pattern or "?" in pattern or "[" in pattern


def matches(name: str, pattern: str) -> bool:
    # Most globs are a prefix and a star, and need no regular expression compiled.
    if not is_glob(start := pattern.rstrip("*")):
        return name == pattern if start == pattern else name.startswith(start)
    return fnmatchcase(name, pattern)


def passes(name: str | None, patterns: Collection[str] | None) -> bool:
    """Whether a name passes a filter. No filter passes everything."""
    if patterns is None or name is None:
        return patterns is None
    return name in patterns or any(matches(name, pattern) for pattern in patterns)


def server_part(pattern: str) -> str | None:
    """The part of a tool pattern that names servers, if it has one."""
    server, separator, _ = pattern.partition(SEPARATOR)
    return server if separator else None


def names_tool(patterns: Iterable[str], server: str, tool: str) -> bool:
    """Whether a pattern names this tool of this server.

    The two halves of `server__tool` are matched apart, so that no wildcard spans the separator and a server cannot
    qualify by how it names a tool.
    """
    for pattern in patterns:
        first, separator, rest = pattern.partition(SEPARATOR)
        if (matches(server, first) and matches(tool, rest)) if separator else matches(tool, pattern):
            return True
    return False


class ToolIndex:
    """Answers as `names_tool` does, and tries only the patterns whose fixed start is the tool's."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._by_start: dict[str, list[str]] = {}
        self._outright: set[str] = set()
        self._prefixes: set[str] = set()
        for pattern in patterns:
            if (start := _WILDCARD.split(pattern.split(SEPARATOR, 1)[-1], maxsplit=1)[0]) == pattern:
                self._outright.add(pattern)
            elif f"{start}*" == pattern:
                self._prefixes.add(start)
            else:
                self._by_start.setdefault(start, []).append(pattern)
        self._lengths = sorted({len(start) for start in (*self._prefixes, *self._by_start)})

    def names(self, server: str, tool: str) -> bool:
        if tool in self._outright:
            return True
        for length in self._lengths:
            if (start := tool[:length]) in self._prefixes:
                return True
            if (patterns := self._by_start.get(start)) and names_tool(patterns, server, tool):
                return True
        return False


def may_name_tool(patterns: Iterable[str], server: str, tool: str) -> bool:
    """For policies that only restrict, where covering too much is the safe error: either form of the name will do."""
    return any(matches(tool, pattern) or matches(server + SEPARATOR + tool, pattern) for pattern in patterns)
