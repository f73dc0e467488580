import pytest

from tests.console.browser import Browser


@pytest.fixture
def browser(admin, chain):
    """The first admin, in a tenant that has one sidecar."""
    return Browser.of(admin)
