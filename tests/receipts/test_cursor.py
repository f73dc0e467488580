import random

import pytest

from sidecar.receipts import cursor
from sidecar.receipts.chain import segment_name


def test_batches_hold_every_whole_line_once(tmp_path, monkeypatch):
    chance = random.Random(5)
    monkeypatch.setattr(cursor, "_BATCH_BYTES", 64)
    monkeypatch.setattr(cursor, "MAX_BATCH_RECEIPTS", 5)
    lines = [b"%d%b\n" % (seq, b"x" * chance.choice([0, 3, 20, 60, 61, 300])) for seq in range(600)]
    for first in (0, 200, 400):
        (tmp_path / segment_name(first)).write_bytes(b"".join(lines[first : first + 200]) + b"torn" * (first == 400))
    reader, seq = cursor.Cursor(tmp_path), 0
    while seq < len(lines):
        end = min(seq + chance.randint(1, 9), len(lines))
        data, count = reader.read(seq, end)
        assert data == b"".join(lines[seq : seq + count])
        assert 1 <= count <= min(5, end - seq) and (count == 1 or len(data) <= 64)
        seq = max(0, seq + count - chance.choice([0] * 9 + [4]))
    with pytest.raises(cursor.Trimmed):
        reader.read(600, 601)
    assert reader.bytes_before(450) == len(b"".join(lines[:450]))


def test_trimmed_segment_no_longer_counts_as_shipped_bytes(tmp_path):
    for seq in range(2):
        (tmp_path / f"{seq:016}.jsonl").write_bytes(b"line\n")
    reader = cursor.Cursor(tmp_path)
    reader.read(0, 1)
    (tmp_path / f"{0:016}.jsonl").unlink()
    assert reader.bytes_before(1) == 0
