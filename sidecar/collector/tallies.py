"""What each call adds to the running totals from which the console's figures come. No I/O.

Invariants:
- A total is the sum of what the rows of `calls` add. When a row changes or is pruned, what it added is taken back in
  the same transaction.
- A total of no calls is deleted, so a pruned person's names go with their calls.
"""

import math
from collections.abc import Iterator
from enum import IntEnum
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from sidecar.collector.batch import Facet
from sidecar.collector.clock import SECOND_US
from sidecar.collector.keys import Keys
from sidecar.policy.observed import Checked, Credential

MINUTE_US = 60 * SECOND_US
DAY_US = 86_400 * SECOND_US
BANDS = 256
_BANDS_PER_DOUBLING = 4
_MAX_AMOUNT = 10**10
"""A larger figure counts as unknown, since a sum that overflowed would block its chain."""
_MAX_GROUNDS_BYTES = 16 * 2**10


class Series(IntEnum):
    """What the `period` and `subject` of a total stand for."""

    MINUTE = 0  # A minute.
    FACET = 1  # A day, and a facet.
    DURATION = 2  # A day, and a tool's number plus a band of durations.
    CASE = 3  # Calls that any policy must decide alike, as far as receipts tell. The label is their common payload.
    SESSION = 4  # A session, whose id is the label.
    SERVER = 5  # The calls to a server that have an outcome.


class Totals(NamedTuple):
    """`models` counts the model calls that were forwarded. Of those, some are `uncounted` or `unpriced`."""

    calls: int = 0
    denied: int = 0
    passed: int = 0
    failed: int = 0
    unknown: int = 0
    models: int = 0
    tokens: int = 0
    uncounted: int = 0
    cost_micros: int = 0
    unpriced: int = 0

    @property
    def settled(self) -> int:
        return self.passed + self.failed + self.unknown


class _Grounds(Struct, frozen=True, gc=False, omit_defaults=True):
    kind: str | None = None
    decision: str = "deny"
    reason: str = ""
    provider: str | None = None
    model: str | None = None
    caller: Credential | None = None
    agent: str | None = None
    checks: tuple[Checked, ...] = ()


class _Measures(Struct, gc=False):
    duration_us: Any = None
    input_tokens: Any = None
    output_tokens: Any = None
    cached_tokens: Any = None
    cache_write_tokens: Any = None
    input_includes_cached: Any = None
    cost_micros: Any = None


class _Decision(Struct, gc=False):
    payload: _Grounds


class _Outcome(Struct, gc=False):
    payload: _Measures


_decode_decision, _decode_outcome = msgspec.json.Decoder(_Decision).decode, msgspec.json.Decoder(_Outcome).decode


def grounds_of(line: bytes) -> str:
    """The part of a decision's payload that replay reads, as JSON."""
    try:
        grounds = msgspec.json.encode(_decode_decision(line).payload)
    except msgspec.ValidationError:
        return "{}"
    return grounds.decode() if len(grounds) <= _MAX_GROUNDS_BYTES else "{}"


def measures_of(line: bytes, result: str | None) -> dict[str, int | None]:
    """The columns of `calls` that come from an outcome's figures."""
    found = _decode_outcome(line).payload
    return {
        "duration_us": _amount(found.duration_us, 2**53),
        "tokens": _tokens(found, result),
        "cost_micros": _amount(found.cost_micros),
    }


def _tokens(found: _Measures, result: str | None) -> int | None:
    """All that a model read and wrote, or None if a part is not known."""
    # A whole reply that counts no output, such as an embedding, has none. One that was cut may have had any amount.
    parts = [found.input_tokens, 0 if found.output_tokens is None and result == "PASS" else found.output_tokens]
    if found.input_includes_cached is False:
        parts += [found.cached_tokens or 0, found.cache_write_tokens or 0]
    return None if None in map(_amount, parts) else sum(parts)


def _amount(value: object, most: int = _MAX_AMOUNT) -> int | None:
    return value if type(value) is int and 0 <= value <= most else None


@lru_cache(maxsize=4096)
def name_number(keys: Keys, *names: str | None) -> int:
    """A subject that stands for some names, with room for a band to be added."""
    return keys.number(names) // BANDS * BANDS


def band_of(duration_us: int) -> int:
    return math.ceil(math.log2(max(duration_us, 1)) * _BANDS_PER_DOUBLING)


def percentile_us(calls_by_band: dict[int, int], fraction: float) -> int | None:
    """The top of the band that holds the percentile, which is under a fifth above it."""
    left = math.ceil(sum(calls_by_band.values()) * fraction)
    for band, count in sorted(calls_by_band.items()):
        if (left := left - count) <= 0:
            return round(math.exp2(band / _BANDS_PER_DOUBLING))
    return None


class Difference:
    """What one transaction adds to each total."""

    def __init__(self, keys: Keys) -> None:
        self._keys = keys
        self._sums: dict[tuple[Series, int, int], list[Any]] = {}

    def count(self, call: dict[str, Any], facet: Facet, grounds: str | None, sign: int) -> None:
        """Add a row of `calls`, or take it back. `grounds` is needed only for a case that may be new."""
        if call["grounds"] is None:
            return
        added = [(at, sign * amount) for at, amount in enumerate(_totals(call, facet)) if amount]
        for key, label in self._places(call, facet, grounds):
            if (entry := self._sums.get(key)) is None:
                entry = self._sums[key] = [[0] * len(Totals._fields), 0, None]
            for at, amount in added:
                entry[0][at] += amount
            entry[1], entry[2] = max(entry[1], call["time_us"]), entry[2] or label

    def rows(self, tenant_id: int) -> list[dict[str, Any]]:
        return [
            {"tenant_id": tenant_id, "series": series.value, "period": period, "subject": subject}
            | {"last_us": last_us, "label": label, **dict(zip(Totals._fields, sums, strict=True))}
            for (series, period, subject), (sums, last_us, label) in self._sums.items()
            if any(sums)
        ]

    def _places(
        self, call: dict[str, Any], facet: Facet, grounds: str | None
    ) -> Iterator[tuple[tuple[Series, int, int], str | None]]:
        day = call["time_us"] // DAY_US
        yield (Series.MINUTE, call["time_us"] // MINUTE_US, 0), None
        yield (Series.FACET, day, call["facet"]), None
        yield (Series.CASE, 0, call["grounds"]), grounds
        if call["session"] is not None:
            yield (Series.SESSION, 0, call["session"]), call["session_id"]
        if call["result"] is not None:
            yield (Series.SERVER, 0, name_number(self._keys, facet.server)), None
        if call["result"] in ("PASS", "FAIL") and call["duration_us"] is not None:
            tool = name_number(self._keys, facet.server, facet.tool)
            yield (Series.DURATION, day, tool + band_of(call["duration_us"])), None


def _totals(call: dict[str, Any], facet: Facet) -> Totals:
    result, tokens, cost = call["result"], call["tokens"], call["cost_micros"]
    counts = 1, facet.decision == "deny", result == "PASS", result == "FAIL", result == "UNKNOWN"
    if facet.kind != "model_call" or not call["awaits_outcome"]:
        return Totals(*counts)
    return Totals(*counts, 1, tokens or 0, tokens is None, cost or 0, cost is None)
