import os

import pytest

from tests.harness import ROOT
from tests.judge.models import says


@pytest.fixture
def model(make_server):
    """A System One server that allows everything."""
    server = make_server()
    server.script = lambda _: says()
    return server


@pytest.fixture
def without_sdk(tmp_path):
    """An environment in which typesafe-sdk cannot be imported."""
    (tmp_path / "typesafe_sdk.py").write_text("raise ModuleNotFoundError(name='typesafe_sdk')")
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}
