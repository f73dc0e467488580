"""The lines of a log that are not receipts: the collector's own entries, and stubs. No I/O.

An entry is signed like a receipt, by the log's key. It has `log` and `index`, which no receipt may have, so it is
valid at one place in one log. `by` says who did it: a token's name, a workload, or `collector`.

| `type`      | Fields besides `v`, `type`, `log`, `index`, `time`, `by`                                          |
|-------------|---------------------------------------------------------------------------------------------------|
| `time`      | none. Append one before a batch whenever `time_is_due`                                            |
| `enrolment` | `chain`, `public_key` (hex), `tenant`, `workload`. Before the chain's first receipt               |
| `policy`    | `policy_digest`, and what else describes the change. Or `missing_policies`, after their receipts  |
| `token`     | `action`, `name`, `role`                                                                          |
| `approval`  | `approval` (its id), `decision`, and what else identifies the call                                |
| `fork`      | `chain`, `seq`, `receipt` (the conflicting line, as text)                                         |
| `prune`     | `indexes` (one list from `prune_batches`), `reason`. In the same transaction as removing the lines |

Verification reads the fields of `enrolment`, `fork` and `prune`, and `missing_policies`. Any entry may have more.
"""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import msgspec
import orjson
from msgspec import Meta, Struct

from sidecar.receipts.checks import NotIntact, Payload, Signed, parse, parse_receipt
from sidecar.receipts.format import ENTRY_TYPES, VERSION, seal, timestamp
from sidecar.receipts.note import Signer

PRUNABLE_TYPES = frozenset({"decision", "outcome", "summary", "approval"})
"""What retention may remove. The rest is needed to verify what remains, and to tell which chains are closed."""
TIME_INTERVAL_NS = 1_000_000_000
MAX_PRUNE_RUNS = 10_000

Hash = Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]
Count = Annotated[int, Meta(ge=0)]


class Entry(Struct, gc=False):
    """The fields that verification reads."""

    v: int
    type: str
    log: str
    index: Count
    time: str
    by: str
    chain: str | None = None
    seq: int | None = None
    public_key: str | None = None
    tenant: str | None = None
    workload: Any = None
    indexes: tuple[tuple[Count, Count], ...] = ()
    missing_policies: tuple[Hash, ...] = ()


class Stub(Struct, gc=False, forbid_unknown_fields=True):
    """What is left of a pruned line: its leaf hash and, for a receipt, its place in its chain."""

    pruned: Hash
    chain: str | None
    seq: Count | None


_ENTRY, _STUB = msgspec.json.Decoder(Signed[Entry]), msgspec.json.Decoder(Stub)
_STUB_START = b'{"pruned":'


def seal_entry(signer: Signer, kind: str, index: int, time_ns: int, by: str, /, **fields: Any) -> bytes:
    """The line, with its newline, of the entry that will be leaf `index`. Raises ValueError for unfit fields."""
    if kind not in ENTRY_TYPES:
        raise ValueError(f"`{kind}` is not a type of entry")
    place = {"v": VERSION, "type": kind, "log": signer.origin, "index": index, "time": timestamp(time_ns), "by": by}
    line = seal(fields | place, signer.key)
    # Nothing leaves a log, so an entry that the verifier refuses would spoil every later export.
    try:
        parse_entry(line)
    except NotIntact as error:
        raise ValueError(str(error)) from None
    return line


def time_is_due(last_time_ns: int | None, now_ns: int) -> bool:
    """Whether a batch needs a `time` entry before it. Their times only ever rise, even if a clock steps back."""
    return last_time_ns is None or now_ns - last_time_ns > TIME_INTERVAL_NS


def prune_batches(indexes: Iterable[int]) -> Iterator[list[list[int]]]:
    """Ascending indexes as `[first, end]` runs, `end` excluded, in lists that each fit one `prune` entry."""
    runs: list[list[int]] = []
    for index in indexes:
        if runs and runs[-1][1] == index:
            runs[-1][1] += 1
            continue
        if len(runs) == MAX_PRUNE_RUNS:
            yield runs
            runs = []
        runs.append([index, index + 1])
    if runs:
        yield runs


def stub_line(leaf: bytes, chain: str | None, seq: int | None) -> bytes:
    """What an export holds in place of a pruned line. `chain` and `seq` are None unless it was a receipt."""
    return orjson.dumps({"pruned": leaf.hex(), "chain": chain, "seq": seq}, option=orjson.OPT_APPEND_NEWLINE)


def parse_entry(line: bytes) -> Entry:
    """What an entry claims, before its signature is checked. Raises NotIntact."""
    entry = parse(line, _ENTRY).payload
    if entry.type == "enrolment" and None in (entry.chain, entry.public_key, entry.tenant):
        raise NotIntact(10, "the enrolment is incomplete", "`chain`, `public_key` and `tenant`", "fewer")
    if entry.type == "prune" and not all(first < end <= entry.index for first, end in entry.indexes):
        raise NotIntact(10, "the prune entry names no earlier entries", f"runs below {entry.index}", entry.indexes)
    return entry


def parse_line(line: bytes) -> Payload | Entry | Stub:
    """Any line of an export, before any signature is checked. Raises NotIntact."""
    if line.startswith(_STUB_START):
        stub = parse(line, _STUB)
        expected = stub_line(bytes.fromhex(stub.pruned), stub.chain, stub.seq)
        if line != expected or (stub.chain is None) != (stub.seq is None):
            raise NotIntact(2, "the stub is malformed", "a hash, with a chain and a seq or neither", repr(line)[1:])
        return stub
    try:
        return parse_receipt(line)
    except NotIntact:
        if b'"log":' not in line:
            raise
    return parse_entry(line)
