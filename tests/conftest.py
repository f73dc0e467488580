import compileall
import gc
import signal
from functools import cache

import pytest

from tests.collector.rig import Chain, Collector, Postgres
from tests.harness import ROOT, Sidecar, preceded_by, settings_for
from tests.tls import Authority
from tests.wire import Server


def pytest_configure():
    # Under PYTHONDONTWRITEBYTECODE, each of some hundred processes would compile the package anew.
    compileall.compile_dir(ROOT / "sidecar", quiet=2)


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_xdist_auto_num_workers():
    # Tests often wait for a timeout or a retry, and one more worker than cores uses that time.
    return (yield) + 1


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    # The SDKs that tests import make many objects that live for ever. Walking them again and again takes seconds.
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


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
def authority(tmp_path):
    return Authority(tmp_path)


@pytest.fixture
def make_server(request):
    """Starts scripted servers that are stopped when the test ends."""

    def make(*arguments, **options):
        server = Server(*arguments, **options)
        request.addfinalizer(server.stop)
        return server

    return make


@pytest.fixture
def server(make_server):
    return make_server()


@pytest.fixture
def sidecar(run_sidecar, server):
    """An enforcing sidecar before `server`, which allows `echo` and `read_*`."""
    return run_sidecar(settings_for(server.url, ["echo", "read_*"]))


@pytest.fixture(scope="session")
def postgres():
    server = Postgres()
    yield server
    server.remove()


@pytest.fixture
def dialect():
    """The kind of database behind `collector` and `new_database`. Parametrize it to add "postgres"."""
    return "sqlite"


@pytest.fixture
def new_database(dialect, request):
    """Makes the `database` of a collector."""
    return request.getfixturevalue("postgres").database if dialect == "postgres" else lambda: None


@pytest.fixture(scope="session")
def shared_collector(request, tmp_path_factory):
    """Gives the one collector for a dialect and arguments, which starts at its first use."""

    @cache
    def shared(dialect, *arguments):
        database = request.getfixturevalue("postgres").database() if dialect == "postgres" else None
        collector = Collector(tmp_path_factory.mktemp("collector"), *arguments, database=database).launch()
        request.addfinalizer(collector.kill)
        return collector.ready()

    return shared


@pytest.fixture
def collector(shared_collector, dialect):
    """One that tests share, each with tenants of its own. A test that stops one uses `make_collector`."""
    return shared_collector(dialect)


@pytest.fixture
def make_collector(tmp_path):
    """Makes collectors, not yet started, that are killed when the test ends."""
    made = []

    def make(*arguments, **options):
        made.append(Collector(tmp_path / f"collector{len(made)}", *arguments, **options))
        return made[-1]

    yield make
    for each in made:
        if each.process:
            each.kill()


@pytest.fixture
def admin(collector):
    return collector.tenant()


@pytest.fixture
def chain(admin):
    return Chain(admin.role("sidecar")).enrol()
