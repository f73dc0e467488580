"""Deletes the segments that the collector has acknowledged, so that what is left still verifies."""

from itertools import pairwise
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from sidecar.receipts import state
from sidecar.receipts.ack import Trim, seal_trim, verify_ack, verify_trim
from sidecar.receipts.chain import TRIM, Chain, first_seq, segments_in
from sidecar.receipts.checks import NotIntact
from sidecar.receipts.cursor import Cursor, Trimmed
from sidecar.receipts.format import VERSION, link
from sidecar.receipts.marks import mark_of, pass_full
from sidecar.receipts.note import VerifierKey


def trim_spool(chain_dir: Path, key: Ed25519PrivateKey, chain_id: str, ack_line: bytes, log_key: VerifierKey) -> int:
    """Delete each segment, but the last, that `ack_line` wholly covers. Returns the bytes freed.

    `chain_dir` is the folder that holds `receipts/`.
    With nothing to delete it only lists the folder. Otherwise it reads those segments, so call it off the event loop,
    one call at a time. The spool may be writing meanwhile, and its recovery finds the trim by itself.
    Raises OSError, or NotIntact, with nothing deleted, if the acknowledgement is not for this very chain.
    """
    ack = verify_ack(ack_line, log_key, chain_id)
    folder = chain_dir / state.RECEIPTS
    files = [file for file in segments_in(folder) if first_seq(file) is not None]
    covered = [file for file, following in pairwise(files) if (first_seq(following) or 0) <= ack.seq + 1]
    if not covered:
        return 0

    chain = Chain(key.public_key())
    kept = chain.resume(files)
    if newly_covered := [file for file in kept if file in covered]:
        chain.ack = ack
        pass_full(chain, newly_covered, key)
        assert chain.tenant is not None and chain.prev
        trim = Trim(
            v=VERSION,
            type="trim",
            chain=chain_id,
            tenant=chain.tenant,
            public_key=key.public_key().public_bytes_raw().hex(),
            seq=chain.seq - 1,
            hash=chain.prev,
            closed=chain.closed,
            open_calls=list(chain.open_calls.items()),
            log_key=str(log_key),
            ack=ack_line.decode(),
        )
        if chain.seq <= ack.seq and (found := _hash_at(folder, ack.seq)) != ack.hash:
            raise NotIntact(6, "the collector acknowledged another receipt", ack.hash, found)
        verify_trim(line := seal_trim(trim, key), key.public_key())
        # A crash here leaves the old trim with all its segments, or the new one with some to spare.
        state.write_whole(folder / TRIM, line)

    freed = 0
    for file in covered:
        freed += file.stat().st_size
        mark_of(file).unlink(missing_ok=True)
        file.unlink()
        # Oldest first and one at a time, so that whatever a crash leaves is an unbroken run.
        state.sync_folder(folder)
    return freed


def _hash_at(folder: Path, seq: int) -> str:
    """A line's hash stands for all before it, and the chain was checked when this process began."""
    try:
        return link(Cursor(folder).read(seq, seq + 1)[0])
    except Trimmed:
        return "none"
