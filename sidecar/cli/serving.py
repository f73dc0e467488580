"""Runs a sidecar for a command, and tells a person why it could not."""

import logging
from collections.abc import Coroutine
from typing import Any

import uvloop

from sidecar.cli.output import echo
from sidecar.proxy.errors import StartError
from sidecar.proxy.gate.drift import Drifted
from sidecar.proxy.logs import start_logging
from sidecar.receipts.spool import SpoolUnavailable, StateError


def run_until_stopped(service: Coroutine[Any, Any, None], handler: logging.Handler | None = None) -> None:
    start_logging(handler)
    # glibc keeps twice the largest block that was ever freed (mallopt(3), M_MMAP_THRESHOLD). With less, it gives back
    # the pages of each large message, and faulting them in again doubles the cost.
    bytes(8 * 2**20)
    try:
        uvloop.run(service)
    except (Drifted, StartError, StateError, SpoolUnavailable) as error:
        echo(*str(error).splitlines(), err=True)
        raise SystemExit(3 if isinstance(error, Drifted) else 1) from None
