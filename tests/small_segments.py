"""Runs the real programs with segments of a few receipts instead of 16 MiB, and with a host name of no machine."""

from tests.harness import preceded_by

_PRELUDE = """\
import socket
from sidecar.receipts import writer
writer.SEGMENT_BYTES = {}
socket.gethostname = lambda: "pod-1"
"""


def environment(folder, segment_bytes):
    return preceded_by(_PRELUDE.format(segment_bytes), folder)
