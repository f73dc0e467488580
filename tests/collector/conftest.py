import pytest

from tests.collector.rig import DIALECTS


@pytest.fixture(params=DIALECTS)
def dialect(request):
    return request.param
