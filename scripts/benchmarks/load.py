"""One timed run of wrk against one program, and what that program spent on it."""

import json
import shutil
import subprocess
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import psutil

from scripts.benchmarks.workloads import Workload


class BenchmarkError(Exception):
    """No honest figure can be given."""


@dataclass(frozen=True)
class Target:
    url: str
    pid: int
    headers: dict[str, str]
    with_children: bool = True
    """False where the children are the server."""
    around_run: Callable[[], AbstractContextManager[object]] = nullcontext
    """The program's CPU is counted until this has ended."""


@dataclass(frozen=True)
class Sample:
    calls: int
    cpu_us: float
    calls_per_s: float
    p50_us: float
    p99_us: float
    memory_mb: float


def program(name: str) -> str:
    if path := shutil.which(name):
        return path
    raise BenchmarkError(f"Install {name} and put it on PATH.")


def family(target: Target) -> list[psutil.Process]:
    parent = psutil.Process(target.pid)
    return [parent, *parent.children(recursive=True)] if target.with_children else [parent]


def cpu_s(target: Target) -> float:
    """User and system time of every thread, and of children both running and ended."""
    times = [process.cpu_times() for process in family(target)]
    return sum(
        spent.user + spent.system + target.with_children * (spent.children_user + spent.children_system)
        for spent in times
    )


def run_load(target: Target, workload: Workload, connections: int, seconds: int) -> Sample:
    headers = [f"--header={name}: {value}" for name, value in (workload.headers() | target.headers).items()]
    options = ["--threads=1", f"--connections={connections}", f"--duration={seconds}", "--timeout=30", *headers]
    script = [
        f"--script={Path(__file__).with_suffix('.lua')}",
        target.url,
        workload.body(),
        str(workload.padding_bytes),
    ]
    command = [program("wrk"), *options, *script]
    before_s = cpu_s(target)
    with target.around_run():
        done = subprocess.run(command, capture_output=True, text=True, timeout=seconds + 60)
    spent_s = cpu_s(target) - before_s
    if done.returncode:
        raise BenchmarkError(f"wrk failed: {done.stdout}{done.stderr}")
    report = json.loads(done.stdout.splitlines()[-1])
    if report["wrong"] or report["socket_errors"] or not report["calls"]:
        raise BenchmarkError(
            f"{target.url} gave {report['calls']} right and {report['wrong']} wrong replies, "
            f"with {report['socket_errors']} socket errors.\n{done.stderr}"
        )
    return Sample(
        calls=report["calls"],
        cpu_us=spent_s * 1e6 / report["calls"],
        calls_per_s=report["calls"] * 1e6 / report["duration_us"],
        p50_us=report["p50_us"],
        p99_us=report["p99_us"],
        memory_mb=sum(process.memory_info().rss for process in family(target)) / 1e6,
    )
