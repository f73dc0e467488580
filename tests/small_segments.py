"""Runs the real programs with segments of a few receipts instead of 16 MiB, and with a host name of no machine."""

import os

from tests.harness import ROOT

_PRELUDE = """\
import socket
from sidecar.receipts import writer
writer.SEGMENT_BYTES = {}
socket.gethostname = lambda: "pod-1"
"""


def environment(folder, segment_bytes):
    (prelude := folder / "prelude").mkdir(parents=True, exist_ok=True)
    (prelude / "sitecustomize.py").write_text(_PRELUDE.format(segment_bytes))
    return os.environ | {"PYTHONPATH": f"{prelude}{os.pathsep}{ROOT}"}
