"""Hands a condition the parts of a call that it reads, and refuses those that a server could read otherwise."""

from collections.abc import Mapping
from typing import Any

from sidecar.policy.syntax import Reads
from sidecar.protocol.strict import fold, has_like_keys

MAX_VALUES = 100_000

_WHOLE = Reads(whole=True)
_UNSEEN = Reads()


class ConditionError(ValueError):
    """A condition has no answer for this call. The text never quotes an argument, so it can go into a receipt."""


class AmbiguousKeys(ConditionError):
    """A server that ignores case would read another argument than the condition does."""


def check_argument_keys(arguments: Mapping[str, Any], like_keys: bool | None = None) -> None:
    """Call it once where any rule covers a call. `like_keys` is `has_like_keys`, if that is known already."""
    if has_like_keys(arguments) if like_keys is None else like_keys:
        raise AmbiguousKeys("Two keys in the arguments differ only in case. Send one of them.")


class Excerpt:
    """Copies what a condition reads of one variable. The CEL library would convert all of it, for every rule."""

    def __init__(self, variable: str, spellings: Mapping[str, list[str]] | None) -> None:
        """With `spellings`, a key that is another spelling of one in the condition is refused."""
        self._variable, self._spellings = variable, spellings
        self._left = MAX_VALUES

    def of(self, value: Any, reads: Reads) -> Any:
        if not (reads.whole or reads.fields or reads.each):
            return None
        kind = type(value)
        if kind is str:
            # The CEL library would end the string there, and so miss what follows.
            if "\0" in value:
                raise ConditionError(f"A string that it reads in `{self._variable}` holds a NUL character.")
        elif kind is dict:
            return self._object(value, reads)
        elif kind is list:
            self._spend(len(value))
            each = _widened(reads.each or _UNSEEN, reads.whole)
            return [self.of(item, each) for item in value]
        elif kind is int and not -(2**63) <= value < 2**63:
            try:
                return float(value)
            except OverflowError:
                raise ConditionError(f"A number that it reads in `{self._variable}` is too large.") from None
        return value

    def _object(self, value: dict[str, Any], reads: Reads) -> dict[str, Any]:
        copy: dict[str, Any] = {}
        for name, part in reads.fields.items():
            if name in value:
                copy[name] = self.of(value[name], _widened(part, reads.whole))
            elif self._spellings is not None:
                self._spend(len(value))
                if fold(name) in map(fold, value):
                    raise _misspelt(name)
        if reads.whole or reads.each:
            self._spend(len(value))
            for key, item in value.items():
                if key not in copy:
                    self.of(key, _WHOLE)
                    if self._spellings and key not in (meant := self._spellings.get(fold(key), (key,))):
                        raise _misspelt(meant[0])
                    copy[key] = self.of(item, _WHOLE) if reads.whole else None
        return copy

    def _spend(self, values: int) -> None:
        self._left -= values
        if self._left < 0:
            raise ConditionError(f"It would read more than {MAX_VALUES:,} values of `{self._variable}`.")


def _widened(reads: Reads, whole: bool) -> Reads:
    return Reads(reads.fields, reads.each, True) if whole else reads


def _misspelt(name: str) -> AmbiguousKeys:
    return AmbiguousKeys(f"A key in the arguments is another spelling of `{name}`. Write it exactly so.")
