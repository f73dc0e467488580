import pytest

from tests.collector.conftest import admin, chain, make_collector  # noqa: F401
from tests.collector.rig import Collector
from tests.console.browser import Browser

on_both_databases = pytest.mark.parametrize("collector", ["sqlite", "postgres"], indirect=True)


@pytest.fixture(scope="session")
def collectors():
    started = {}
    yield started
    for each in started.values():
        each.kill()


@pytest.fixture
def collector(request, collectors, tmp_path_factory):
    """One that tests share, each with tenants of its own. It is on SQLite unless the test asks for both."""
    if (kind := getattr(request, "param", "sqlite")) not in collectors:
        database = request.getfixturevalue("postgres").database() if kind == "postgres" else None
        collectors[kind] = Collector(tmp_path_factory.mktemp("collector"), database=database).start()
    return collectors[kind]


@pytest.fixture
def browser(admin, chain):  # noqa: F811
    """The first admin, in a tenant that has one sidecar."""
    return Browser.of(admin)
