"""Ships the chains that `sidecar stdio` left behind, when it was killed or could not reach the collector.

Without this, such a chain would wait until as many clients run at once again, and its folder is taken anew.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from sidecar.proxy.link.shipper import Shipper, kept_in
from sidecar.proxy.logs import log
from sidecar.receipts.chain import segments_in
from sidecar.receipts.checks import CannotCheck, NotIntact, parse_receipt
from sidecar.receipts.spool import Spool, SpoolUnavailable, StateError, StateLocked
from sidecar.receipts.state import CHAINS, PUBLIC_KEY, RECEIPTS


async def ship_leftovers(state_dir: Path, tenant: str, shipper_of: Callable[[Spool], Shipper]) -> None:
    for folder in await asyncio.to_thread(_unfinished, state_dir):
        try:
            spool = Spool.open(state_dir, tenant, "disk", folder)
            await spool.close()
        except StateLocked:
            continue
        except (StateError, SpoolUnavailable) as error:
            log(logging.ERROR, "shipping_failed", detail=str(error), folder=str(folder))
            continue
        shipper = shipper_of(spool)
        shipper.finish()
        await shipper.run()


def _unfinished(state_dir: Path) -> list[Path]:
    folders = sorted(key.parent for key in state_dir.glob(f"{CHAINS}/*/{PUBLIC_KEY}"))
    return [folder for folder in folders if not _is_shipped(folder)]


def _is_shipped(folder: Path) -> bool:
    """Whether the collector has acknowledged the chain to its end, and that is a `close`."""
    with suppress(OSError, IndexError, NotIntact, CannotCheck), segments_in(folder / RECEIPTS)[-1].open("rb") as file:
        last = parse_receipt(deque(file, 1)[0])
        return last.type == "close" and last.seq < kept_in(folder).next_seq
    return False
