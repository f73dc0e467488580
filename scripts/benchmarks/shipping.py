"""What shipping costs a sidecar, told apart from what any busy program on the same cores costs it."""

import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from scripts.benchmarks.load import BenchmarkError, Target
from scripts.benchmarks.proxies import sidecar
from sidecar.proxy.link.shipper import kept_in
from sidecar.receipts.chain import first_seq, segments_in
from sidecar.receipts.state import RECEIPTS
from tests.collector.rig import Collector


@contextmanager
def shipping(folder: Path, upstream_url: str, apart: bool = False) -> Iterator[Target]:
    """With `apart`, the collector stands still under the load, and takes the receipts afterwards."""

    @contextmanager
    def until_shipped() -> Iterator[None]:
        if apart:
            collector.process.send_signal(signal.SIGSTOP)
        yield
        collector.process.send_signal(signal.SIGCONT)
        await_shipped(folder / ".sidecar")

    collector = Collector(folder / "collector").start()
    try:
        (folder / "token").write_text(collector.tenant("acme").role("sidecar").token)
        with sidecar(folder, upstream_url, collector={"url": collector.url, "token": {"file": "token"}}) as target:
            yield replace(target, around_run=until_shipped)
    finally:
        collector.kill()


def await_shipped(state: Path) -> None:
    """This reads the sidecar's files, since to answer a scrape would count as its work."""
    for _ in range(600):
        time.sleep(0.5)
        segment = segments_in(state / RECEIPTS)[-1]
        if kept_in(state).next_seq == (first_seq(segment) or 0) + segment.read_bytes().count(b"\n"):
            return
    raise BenchmarkError("The collector does not catch up.")


@contextmanager
def beside_a_busy_loop(folder: Path, upstream_url: str) -> Iterator[Target]:
    @contextmanager
    def busy() -> Iterator[None]:
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as loop:
            try:
                yield
            finally:
                loop.kill()

    with sidecar(folder, upstream_url) as target:
        yield replace(target, around_run=busy)
