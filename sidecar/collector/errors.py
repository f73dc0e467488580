"""How a service refuses. The API turns this into HTTP in one place."""

from sidecar.proxy.logs import logger
from sidecar.receipts.shipping import Code, Position


class Failure(Exception):
    """The message is for the caller, and says what to do next."""

    def __init__(self, code: Code, message: str, position: Position | None = None) -> None:
        super().__init__(message)
        self.code, self.position = code, position


def as_failure(error: Exception) -> Failure:
    """What to tell the caller. Any other exception is logged, since its text is not theirs to see."""
    if isinstance(error, Failure):
        return error
    logger.error("internal_error", exc_info=error)
    return Failure(Code.INTERNAL, "The collector failed. Its log says where.")
