import json
import os
import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from sidecar.cli.main import main


@pytest.fixture
def invoke(tmp_path, monkeypatch):
    """Run a command in this process, in an empty folder, with `settings` as its sidecar.yaml."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SIDECAR_CONFIG", raising=False)

    def invoke(*arguments, settings=None):
        if settings is not None:
            Path("sidecar.yaml").write_text(json.dumps(settings, indent=1))
        return CliRunner().invoke(main, arguments, catch_exceptions=False)

    return invoke


@pytest.fixture
def golden(tmp_path):
    """Compare output with a file in golden/. UPDATE_GOLDEN=1 rewrites the file."""

    def golden(name, text):
        text = text.replace(str(tmp_path), "FOLDER")
        text = re.sub(r"\b[0-9a-f]{64}\b", "DIGEST", re.sub(r"sck_[\w-]{43}", "KEY", text))
        file = Path(__file__).with_name("golden") / name
        if os.environ.get("UPDATE_GOLDEN"):
            file.write_text(text)
        assert text == file.read_text()

    return golden


@pytest.fixture
def admin(admin, monkeypatch):
    """The admin of a new tenant, as whom commands run."""
    admin = admin.role("admin")
    monkeypatch.setenv("SIDECAR_COLLECTOR", admin.url)
    monkeypatch.setenv("SIDECAR_TOKEN", admin.token)
    return admin
