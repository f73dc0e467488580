"""The recipe for files under one folder, before the real server-filesystem."""

import json

import pytest

from tests.harness import HEADERS
from tests.interop.clients import LIST, Client, call, python
from tests.interop.outside import node_modules
from tests.recipes import PAGE, recipe

# Every other argument that can hold text is taken for a path, so that a new one fails until the recipe covers it.
NOT_PATHS = {"content": "new", "edits": [], "pattern": "../**", "excludePatterns": [], "sortBy": "name"}


@pytest.fixture
def notes(tmp_path):
    for name in ("notes", "notes-evil"):
        (folder := tmp_path.resolve() / "served" / name).mkdir(parents=True)
        (folder / "file").write_text(f"text in {name}")
    return folder.with_name("notes")


@pytest.fixture
def run(run_sidecar, notes):
    """The server itself would serve the folder above."""
    package = node_modules() / "@modelcontextprotocol/server-filesystem"
    assert f"version {json.loads((package / 'package.json').read_text())['version']}" in PAGE
    servers = {"files": {"command": ["node", str(package / "dist/index.js"), str(notes.parent)]}}
    url = run_sidecar(recipe("Files under one folder", servers, str(notes))).base + "/mcp/servers/files"
    return lambda *steps: Client(python, 2).run(*steps, url=url, headers=HEADERS, root=notes.parent.as_uri())


def test_every_path_argument_is_held_to_the_folder(run, notes):
    inside, evil = str(notes / "file"), notes.with_name("notes-evil") / "file"
    outside = [str(evil), f"{notes}/../notes-evil/file", "notes-evil/file", "~/file", str(notes.with_name("Notes"))]
    allowed, denied = [], []
    for tool in run(LIST)[0]["result"]["tools"]:
        kinds = {name: schema.get("type") for name, schema in tool["inputSchema"].get("properties", {}).items()}
        paths = [name for name, kind in kinds.items() if kind not in ("number", "boolean") and name not in NOT_PATHS]
        usual = {name: NOT_PATHS[name] for name in kinds if name in NOT_PATHS}
        usual |= {name: [inside] if kinds[name] == "array" else inside for name in paths}
        allowed.append(call(tool["name"], **usual))
        for name in paths:
            values = [[inside, path] for path in outside] if kinds[name] == "array" else outside
            denied += [call(tool["name"], **usual | {name: value}) for value in values]

    entries = run(*denied, *allowed)

    assert len(denied) >= 14 * len(outside)
    for step, entry in zip(denied, entries, strict=False):
        assert entry.get("error", {}).get("data", {}).get("reason") in ("RULE_DENIED", "RULE_FAILED"), step
    assert all("result" in entry for entry in entries[len(denied) :])
    assert ((notes / "file").read_text(), evil.read_text()) == ("new", "text in notes-evil")


def test_symlink_leads_out_as_the_page_warns_and_a_search_does_not(run, notes):
    search = call("search_files", path=str(notes), pattern="../**")
    assert "notes-evil" not in str(run(search))
    (notes / "link").symlink_to(notes.with_name("notes-evil"))
    (read,) = run(call("read_text_file", path=f"{notes}/link/file"))
    assert read["result"]["content"][0]["text"] == "text in notes-evil"
