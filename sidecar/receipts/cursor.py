"""Reads a chain's lines back from its segments, for shipping. Its methods block, and run one at a time."""

from itertools import islice
from pathlib import Path

from sidecar.receipts.chain import first_seq, segments_in
from sidecar.receipts.shipping import MAX_BATCH_RECEIPTS

_BATCH_BYTES = 2**20


class Trimmed(Exception):
    """The receipt is no longer in the spool."""


class Cursor:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._segment: Path | None = None
        self._offset = self._seq = 0

    def read(self, first: int, end: int) -> tuple[bytes, int]:
        """Lines from `first` and before `end`, which must be synced, and their number: from one to a batch."""
        lines = self._next(end) if self._segment and first == self._seq else b""
        if not lines:
            self._seek(first)
            lines = self._next(end)
        if not lines:
            raise Trimmed
        return lines, self._seq - first

    def bytes_before(self, seq: int) -> int:
        """The size of the lines before this one that are still in the spool."""
        self._seek(seq)
        assert self._segment
        return self._offset + sum(path.stat().st_size for path in segments_in(self._folder) if path < self._segment)

    def _seek(self, seq: int) -> None:
        starts = [(start, path) for path in segments_in(self._folder) if (start := first_seq(path)) is not None]
        start, segment = max((found for found in starts if found[0] <= seq), default=(0, None))
        if segment is None:
            raise Trimmed
        with segment.open("rb", buffering=2**16) as file:
            self._offset = sum(map(len, islice(file, seq - start)))
        self._segment, self._seq = segment, seq

    def _next(self, end: int) -> bytes:
        assert self._segment
        try:
            with self._segment.open("rb") as file:
                file.seek(self._offset)
                if b"\n" not in (data := file.read(_BATCH_BYTES)):
                    data += file.readline()  # The longest line fills a batch alone.
        except FileNotFoundError:  # It was read to its end, and then trimmed.
            return b""
        size = count = 0
        most = min(end - self._seq, MAX_BATCH_RECEIPTS)
        while count < most and (after := data.find(b"\n", size) + 1):
            size, count = after, count + 1
        self._offset += size
        self._seq += count
        return data[:size]
