import pytest

from tests.collector.rig import Chain, Collector


@pytest.fixture(scope="session", params=["sqlite", "postgres"])
def new_database(request):
    """Makes the `database` of a collector."""
    return request.getfixturevalue("postgres").database if request.param == "postgres" else lambda: None


@pytest.fixture(scope="session")
def collector(new_database, tmp_path_factory):
    """One collector that tests share, each with tenants of its own."""
    shared = Collector(tmp_path_factory.mktemp("collector"), database=new_database()).start()
    yield shared
    shared.kill()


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
