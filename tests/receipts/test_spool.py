import os
import re
import shutil
import subprocess
import sys

import pytest

from sidecar.receipts import writer
from sidecar.receipts.chain import segment_name
from sidecar.receipts.spool import Spool, SpoolUnavailable, StateError, StateLocked
from sidecar.receipts.verifier import verify_chains, verify_path
from tests.harness import ROOT
from tests.receipts.chains import VECTOR, decision, lines, open_spool, outcome, payloads, record, run, segments


@pytest.fixture
def state(tmp_path):
    return tmp_path / "deep" / "state"


def one_call():
    return ("decision", decision("a")), ("outcome", outcome("a"))


def test_one_chain_continues_across_restarts(state):
    first, second = record(state, *one_call()), record(state)
    assert [payload["type"] for payload in payloads(state)] == [
        "start",
        "decision",
        "outcome",
        "close",
        "start",
        "close",
    ]
    assert verify_path(state, state / "public.pem", require_closed=True).chain == first.chain == second.chain
    assert (second.seq, second.unsynced, second.size_bytes) == (6, 0, len(b"".join(lines(state))))
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}Z", payloads(state)[0]["time"])


def test_salts_survive_a_restart_and_differ_by_call_and_chain(state, tmp_path):
    first, again, other = record(state), record(state), record(tmp_path / "other")
    assert first.salt("a") == again.salt("a")
    assert len({first.salt("a"), first.salt("b"), other.salt("a")}) == 3


def test_folder_and_signing_key_are_private(state):
    record(state)
    assert (state.stat().st_mode & 0o777, (state / "signing.pem").stat().st_mode & 0o777) == (0o700, 0o600)


def test_folder_is_locked_until_close(state):
    async def main():
        spool = open_spool(state)
        with pytest.raises(StateLocked, match="Another process"):
            open_spool(state)
        await spool.close()
        spool.append("summary", {})
        with pytest.raises(SpoolUnavailable, match="closed"):
            await spool.stored()
        await open_spool(state).close()

    run(main())
    assert verify_path(state).types == {"start": 2, "close": 2}


def test_refused_value_leaves_the_chain_as_it_was(state):
    async def main():
        spool = open_spool(state)
        with pytest.raises(ValueError):
            spool.append("summary", {"count": 2**53})
        assert spool.append("summary", {}) == f"{spool.chain}:1"
        await spool.close()

    run(main())
    assert verify_path(state).receipts == 3


KILLED = """
import os, pathlib, sys
from tests.receipts.chains import *

async def main():
    spool = open_spool(pathlib.Path(sys.argv[1]), "process")
    for call in "abc":
        spool.append("decision", decision(call))
    spool.append("outcome", outcome("a"))
    spool.append("outcome", outcome("b", "PENDING"))
    await spool.stored()
    os.kill(os.getpid(), 9)

run(main())
"""


def test_open_calls_of_a_killed_process_become_unknown(state):
    assert subprocess.run([sys.executable, "-c", KILLED, state], cwd=ROOT, timeout=60).returncode == -9
    record(state)
    start, *settled, _ = payloads(state)[6:]
    crashed = [{"name": "UPSTREAM", "result": "UNKNOWN", "outcome": "sidecar_crashed"}]
    assert start["type"] == "start"
    assert [(p["call"], p["checks"], p["side_effect"]) for p in settled] == [("b", crashed, None), ("c", crashed, None)]
    assert verify_path(state).open_calls == []


@pytest.mark.parametrize("kept_bytes", [0, 1, 100, -1])
@pytest.mark.parametrize("torn", range(4))
def test_crash_at_any_line_drops_only_the_torn_one(state, torn, kept_bytes):
    record(state, *one_call())
    before = lines(state)
    segments(state)[0].write_bytes(b"".join(before[:torn]) + before[torn][:kept_bytes])
    if torn == 0:
        (state / "public.pem").unlink()
    record(state)
    assert lines(state)[:torn] == before[:torn]
    assert payloads(state)[torn]["type"] == "start"
    assert verify_path(state, state / "public.pem").open_calls == []


def test_segments_are_named_by_first_seq_and_an_empty_one_is_continued(state, monkeypatch):
    monkeypatch.setattr(writer, "SEGMENT_BYTES", 1000)
    spool = record(state, *one_call(), *one_call(), *one_call())
    (state / "receipts" / segment_name(spool.seq)).touch()
    record(state)
    seq = 0
    for file in segments(state):
        assert file.name == segment_name(seq)
        seq += file.read_bytes().count(b"\n")
    assert len(segments(state)) > 3
    assert verify_path(state).receipts == 10


def replace(old, new):
    def damage(state):
        file = segments(state)[0]
        file.write_bytes(file.read_bytes().replace(old, new))

    return damage


DAMAGE = {
    "edit": (replace(b'"allow"', b'"deny"'), "line 2.*changed after signing"),
    "edited last line": (replace(b'"close"', b'"closed"'), "line 4.*changed after signing"),
    "whole but bad last line": (lambda s: segments(s)[0].write_bytes(b"".join(lines(s)) + b"\0\n"), "line 5"),
    "crlf": (replace(b"\n", b"\r\n"), "line 1.*CRLF"),
    "gap": (lambda s: segments(s)[0].write_bytes(b"".join(lines(s)[::2])), "line 2.*missing"),
    "torn earlier segment": (
        lambda s: (os.truncate(segments(s)[0], 30), (s / "receipts" / segment_name(4)).touch()),
        "incomplete",
    ),
    "stray file": (lambda s: (s / "receipts" / "notes.jsonl").write_text("mine"), "should be named"),
    "no receipts": (lambda s: shutil.rmtree(s / "receipts"), "receipts are missing"),
    "no key": (lambda s: (s / "signing.pem").unlink(), "without signing.pem"),
    "bad key": (lambda s: (s / "signing.pem").write_text("x"), "not an Ed25519"),
    "other public key": (lambda s: shutil.copy(VECTOR / "public.pem", s), "does not match"),
}


@pytest.mark.parametrize(("damage", "words"), DAMAGE.values(), ids=DAMAGE)
def test_damage_stops_the_start_and_is_left_as_found(state, damage, words):
    record(state, *one_call())
    damage(state)
    found = lines(state)
    for _ in range(2):
        with pytest.raises(StateError, match=f"{words}.*set it aside"):
            record(state)
    assert lines(state) == found


def test_changed_tenant_stops_the_start(state):
    async def main():
        Spool.open(state, "other", "disk")

    record(state)
    with pytest.raises(StateError, match="`acme`, not `other`"):
        run(main())


def test_unusable_folder_gives_advice(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StateError, match="`state_dir`"):
        record(tmp_path / "file" / "state")


def use_free_chains(state, count=1):
    async def main():
        spools = [Spool.open_free(state, "acme", "disk") for _ in range(count)]
        for spool in spools:
            await spool.close()
        return [spool.chain for spool in spools]

    return run(main())


def test_first_free_chain_is_continued_and_all_share_one_key(state):
    first, second = use_free_chains(state, 2)
    assert use_free_chains(state) == [first]
    assert [report.chain for report in verify_chains(state, state / "public.pem")] == [first, second]
    record(state, *one_call())
    assert len(verify_chains(state, state / "public.pem", require_closed=True)) == 3


@pytest.mark.parametrize(
    ("lost", "start"),
    [("receipts", record), ("chains/1/receipts", use_free_chains)],
)
def test_lost_receipts_are_noticed_beside_other_chains(state, lost, start):
    use_free_chains(state, 2)
    record(state)
    shutil.rmtree(state / lost)
    with pytest.raises(StateError, match="receipts are missing"):
        start(state)


@pytest.mark.parametrize("start", [record, use_free_chains])
@pytest.mark.parametrize(
    ("damage", "words"), [(lambda s: shutil.rmtree(s / "chains"), "receipts are missing"), DAMAGE["no key"]]
)
def test_damage_is_noticed_where_only_stdio_has_run(state, damage, words, start):
    use_free_chains(state)
    damage(state)
    with pytest.raises(StateError, match=words):
        start(state)
