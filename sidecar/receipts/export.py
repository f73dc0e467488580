"""An export: a run of one log, in a folder with all that is needed to verify it.

The collector signs a manifest (`seal_manifest`), so that nobody can pass off part of an export as all that was asked
for. The `export` command then feeds a writer:

    with ExportWriter(folder, manifest_line) as export:
        for lines in entries_from(export.manifest.first, export.manifest.end):   # with `stub_line` for pruned ones
            export.add_lines(lines)
        for line, proof in first enrolments of export.missing_enrolments, and prune entries from `end` on:
            export.add_outside(line, proof)                                      # a whole log needs none
        for digest in export.named_policies:
            export.add_policy(policy_bytes(digest))

All proofs are against the manifest's checkpoint. A line that is pruned after the manifest was signed has no prune
entry under that checkpoint: the writer then raises ExportError, and the export must begin again.
"""

import hashlib
import os
import shutil
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Literal, Self

import msgspec
from msgspec import Struct

from sidecar.receipts import state
from sidecar.receipts.checks import NotIntact, Payload, Signed, parse
from sidecar.receipts.entries import Count, Entry, Hash, Stub, parse_entry, parse_line
from sidecar.receipts.format import VERSION, seal
from sidecar.receipts.note import Signer

MANIFEST, ENTRIES, OUTSIDE, CHECKPOINT, LOG_KEY = "export.json", "log.jsonl", "outside.jsonl", "checkpoint", "log.key"

_BLOCK = 4096


class ExportError(Exception):
    """The export cannot be written. The message tells a person why."""


class Manifest(Struct, frozen=True):
    """The export holds the entries from `first` up to, but not including, `end`."""

    v: int
    type: Literal["export"]
    log_key: str
    checkpoint: str
    first: Count
    end: Count
    frontier: list[Hash]
    consistency: list[Hash]


class Outside(Struct, frozen=True, forbid_unknown_fields=True):
    """An entry beyond the range, with its inclusion proof."""

    line: str
    proof: list[Hash]


_MANIFEST = msgspec.json.Decoder(Signed[Manifest])


def seal_manifest(
    signer: Signer, checkpoint: bytes, first: int, end: int, frontier: Iterable[bytes], consistency: Iterable[bytes]
) -> bytes:
    """The manifest's line. For a whole log, `first` is 0, `end` is the checkpoint's size, and both lists are empty.

    `frontier` is the hashes of `frontier_spans(first)`, and `consistency` those of `consistency_spans(end, size)`.
    """
    left, right = ([step.hex() for step in hashes] for hashes in (frontier, consistency))
    manifest = Manifest(VERSION, "export", str(signer.verifier), checkpoint.decode(), first, end, left, right)
    return seal(msgspec.structs.asdict(manifest), signer.key)


def parse_manifest(line: bytes) -> Manifest:
    """What a manifest claims, before its signature is checked. Raises NotIntact."""
    return parse(line, _MANIFEST).payload


def is_export(path: Path) -> bool:
    return (path / MANIFEST).exists() or (path / OUTSIDE).exists()


class Uncovered:
    """The stubs that no prune entry has covered yet, at one bit each."""

    def __init__(self) -> None:
        self._blocks: dict[int, int] = {}

    def add(self, index: int) -> None:
        block, bit = divmod(index, _BLOCK)
        self._blocks[block] = self._blocks.get(block, 0) | 1 << bit

    def cover(self, prune: Entry) -> None:
        for first, end in prune.indexes:
            for block in range(first // _BLOCK, (end - 1) // _BLOCK + 1):
                low, high = max(first - block * _BLOCK, 0), min(end - block * _BLOCK, _BLOCK)
                if left := self._blocks.pop(block, 0) & ~((1 << high) - (1 << low)):
                    self._blocks[block] = left

    def first(self) -> int | None:
        if not self._blocks:
            return None
        bits = self._blocks[block := min(self._blocks)]
        return block * _BLOCK + (bits & -bits).bit_length() - 1


class ExportWriter:
    """Streams an export into a new or empty folder, and leaves it empty if anything fails.

    It checks that the export is complete, and leaves signatures to the verifier. Raises ExportError or OSError.
    """

    def __init__(self, folder: Path, manifest_line: bytes) -> None:
        try:
            self.manifest = parse_manifest(manifest_line)
        except NotIntact as error:
            raise ExportError(f"The collector's manifest is malformed: {error}.") from None
        self.next_index = self.manifest.first
        self.missing_enrolments: set[str] = set()
        """The chains whose lines were added without their first enrolment."""
        self.named_policies: set[str] = set()
        """The digests that the added decisions name, but for those that the collector said it lacked."""
        self._folder, self._manifest_line = folder, manifest_line
        self._chains: set[str | None] = {None}
        self._enrolled: set[str | None] = set()
        self._uncovered = Uncovered()

    def __enter__(self) -> Self:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        if any(self._folder.iterdir()):
            raise ExportError(f"{self._folder} is not empty. Export to a new folder.")
        with ExitStack() as undo:
            undo.callback(self._discard)
            (self._folder / state.POLICIES).mkdir()
            self._outside = undo.enter_context((self._folder / OUTSIDE).open("wb"))
            self._entries = undo.enter_context((self._folder / ENTRIES).open("wb", buffering=2**20))
            self._undo = undo.pop_all()
        return self

    def add_lines(self, lines: Iterable[bytes]) -> None:
        """Append the next lines of the log, each with its newline."""
        for line in lines:
            try:
                item = parse_line(line)
            except NotIntact as error:
                raise ExportError(f"Entry {self.next_index} of the log is damaged: {error}.") from None
            if isinstance(item, Entry):
                self._note_entry(item)
            elif item.chain is not None and item.chain not in self._chains:
                self._chains.add(item.chain)
                # A chain that changes hands is enrolled again, so only seq 0 shows that an enrolment was its first.
                if (item.seq and self.manifest.first) or item.chain not in self._enrolled:
                    self.missing_enrolments.add(item.chain)
            if isinstance(item, Stub):
                self._uncovered.add(self.next_index)
            elif isinstance(item, Payload) and item.policy_digest is not None:
                self.named_policies.add(item.policy_digest)
            self._entries.write(line)
            self.next_index += 1

    def add_outside(self, line: bytes, proof: Iterable[bytes]) -> None:
        """After the lines, add an enrolment from before the range or a prune entry from after it."""
        try:
            entry = parse_entry(line)
        except NotIntact as error:
            raise ExportError(f"An entry of the log is damaged: {error}.") from None
        self._note_entry(entry)
        if entry.type == "enrolment":
            self.missing_enrolments -= {entry.chain}
        self._outside.write(msgspec.json.encode(Outside(line.decode(), [step.hex() for step in proof])) + b"\n")

    def add_policy(self, canonical: bytes) -> None:
        state.write_whole(state.policy_path(self._folder, hashlib.sha256(canonical).hexdigest()), canonical, 0o644)

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        with self._undo:
            if failure is None:
                self._finish()
                self._undo.pop_all()

    def _note_entry(self, entry: Entry) -> None:
        if entry.type == "enrolment":
            self._enrolled.add(entry.chain)
        elif entry.type == "policy":
            self.named_policies.difference_update(entry.missing_policies)
        elif entry.type == "prune":
            self._uncovered.cover(entry)

    def _finish(self) -> None:
        if self.next_index != self.manifest.end:
            raise ExportError(f"The entries end at {self.next_index}, not at {self.manifest.end}. Export again.")
        if self.missing_enrolments:
            raise ExportError(f"The enrolment of the chain {min(self.missing_enrolments)} is missing.")
        if (index := self._uncovered.first()) is not None:
            raise ExportError(f"Entry {index} is gone, and no prune entry covers it. If pruning just ran, try again.")
        for file in (self._entries, self._outside):
            file.flush()
            os.fsync(file.fileno())
            file.close()
        state.write_whole(self._folder / CHECKPOINT, self.manifest.checkpoint.encode(), 0o644)
        state.write_whole(self._folder / LOG_KEY, f"{self.manifest.log_key}\n".encode(), 0o644)
        # A crash before this leaves a folder with no manifest, which `verify` calls unfinished.
        state.write_whole(self._folder / MANIFEST, self._manifest_line, 0o644)

    def _discard(self) -> None:
        shutil.rmtree(self._folder / state.POLICIES, ignore_errors=True)
        for name in (MANIFEST, ENTRIES, OUTSIDE, CHECKPOINT, LOG_KEY):
            (self._folder / name).unlink(missing_ok=True)
