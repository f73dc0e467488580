"""The README's commands, as written and in order, in a folder that has the checkout's scripts."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor

from tests.dev.rig import Running
from tests.harness import ROOT, wait_for
from tests.interop.clients import Client, call, typescript
from tests.interop.outside import node_modules

BLOCKS = re.findall(r"^```sh\n(.*?)^```", (ROOT / "README.md").read_text(), re.DOTALL | re.MULTILINE)
COMMANDS = "".join(BLOCKS).replace("\\\n", "").splitlines()
SET_UP_S = 600


def use_the_files_server(dev, browser):
    note = dev.folder / "docs/note.txt"
    steps = call("write_file", path=str(note), content="Hello"), call("read_text_file", path=str(note))
    with ThreadPoolExecutor() as pool:
        replies = pool.submit(Client(typescript, 1).prepared(*steps, root=note.parent.as_uri(), **dev.settings))
        inbox = dev.shown(r"held +write_file .* at http://[^/]+(\S+)")[1]
        wait_for(lambda: "write_file" in browser.get(inbox).text)
        assert not note.exists()
        action, fields = browser.get(inbox).form("deny")
        assert browser.send("POST", action.replace("/deny", "/approve"), fields).status == 303
        assert replies.result()[1]["result"]["content"][0]["text"] == "Hello"
    dev.shown("ok +read_text_file")


def test_readme_commands_work_as_written(tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "scripts").symlink_to(ROOT / "scripts")
    (tmp_path / "node_modules").symlink_to(node_modules())  # So that npx takes the pinned server.
    assert COMMANDS[0].startswith("scripts/sidecar demo")
    # `scripts/test` is what runs this test.
    for command in (command for command in COMMANDS if not command.startswith("scripts/test")):
        running = Running(["sh", "-c", f"exec {command}"], tmp_path, npm_config_offline="true")
        try:
            if stays := re.match(r"scripts/sidecar (demo|dev)\b(?! --exit)", command):
                browser = running.ready(SET_UP_S).console()
                if stays[1] == "dev":
                    use_the_files_server(running, browser)
            assert (running.stop() if stays else running.process.wait(SET_UP_S)) == 0, running.output
        finally:
            running.stop(signal.SIGKILL)
