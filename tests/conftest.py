import compileall
import signal

import pytest

from tests.collector.rig import Postgres
from tests.harness import ROOT, Sidecar, preceded_by, settings_for
from tests.wire import Server


def pytest_configure():
    # Under PYTHONDONTWRITEBYTECODE, each of some hundred processes would compile the package anew.
    compileall.compile_dir(ROOT / "sidecar", quiet=2)


@pytest.fixture(scope="session")
def postgres():
    server = Postgres()
    yield server
    server.remove()


@pytest.fixture
def run_sidecar(tmp_path):
    """Start sidecars from settings. They are killed when the test ends."""
    started = []

    def run(settings, **popen_options):
        started.append(Sidecar(tmp_path / f"sidecar{len(started)}", settings, **popen_options))
        return started[-1].start()

    yield run
    for sidecar in started:
        sidecar.stop(signal.SIGKILL)
        assert "Traceback" not in sidecar.log.read_text()


@pytest.fixture
def quick_reloads(tmp_path, monkeypatch):
    """For tests of what follows a reload, which need not wait for the usual polling."""
    env = preceded_by("from sidecar.settings import watch\nwatch.POLL_S = 0.02", tmp_path)
    monkeypatch.setenv("PYTHONPATH", env["PYTHONPATH"])


@pytest.fixture
def server():
    server = Server()
    yield server
    server.stop()


@pytest.fixture
def sidecar(run_sidecar, server):
    """An enforcing sidecar before `server`, which allows `echo` and `read_*`."""
    return run_sidecar(settings_for(server.url, ["echo", "read_*"]))
