"""What both kinds of child have in common: a start, open replies, time limits and an end."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Protocol

from sidecar.policy.reasons import Reason
from sidecar.protocol.text import printable
from sidecar.proxy.errors import UpstreamFault, timed_out
from sidecar.proxy.logs import log
from sidecar.proxy.messages import Outgoing, Reply
from sidecar.proxy.stdio.channel import Channel
from sidecar.proxy.stdio.lines import Line, messages, one_line
from sidecar.proxy.stdio.process import Launch, Process
from sidecar.settings.model import Server

PROGRESS = "notifications/progress"
CANCELLED = "notifications/cancelled"
ASKED_TOKEN, REPORTED_TOKEN = ("params", "_meta", "progressToken"), ("params", "progressToken")

_KEEP_ALIVE_S = 15
_STALL_S = 30
_QUOTED_LINES = 12
_OPENING_METHODS = ("initialize", "server/discover")


class Host(Protocol):
    name: str
    settings: Server
    launch: Launch
    secrets: list[str]
    quote_stderr: bool


class Child(ABC):
    def __init__(self, host: Host, owner: Hashable, on_end: Callable[[], object]) -> None:
        self.owner = owner
        self.process: Process | None = None
        self.used = time.monotonic()
        self.channels: dict[Channel, None] = {}
        """The open replies, oldest first."""
        self._host, self._on_end = host, on_end
        self._established = False
        """Until it is, a child lives only as long as the request that started it."""
        self._only_greeted = True
        self._fault: UpstreamFault | None = None
        self._waiting = 0
        self._writable = asyncio.Event()
        self._full: set[Channel] = set()
        self._stderr: deque[str] = deque(maxlen=_QUOTED_LINES)
        self._schedule()

    @abstractmethod
    async def post(self, lines: list[Line], outgoing: Outgoing) -> Reply: ...

    @abstractmethod
    def _route(self, line: Line) -> None:
        """Pass a message from the server to the reply that it belongs to."""

    @abstractmethod
    def _closed(self, channel: Channel) -> None:
        """A reply has ended, perhaps with requests unanswered."""

    @property
    def working(self) -> bool:
        """Whether a client waits for an answer. A standing stream does not count."""
        return self._waiting > 0 or any(channel.timeout_s is not None for channel in self.channels)

    def start(self) -> None:
        try:
            self.process = Process(self._host.launch, self)
        except OSError as error:
            if error.filename == self._host.launch.cwd:
                why = f"its `cwd` cannot be entered ({error.strerror})"
            elif isinstance(error, FileNotFoundError):
                why = "its program was not found. `command` is a list: a program on PATH, then each argument"
            else:
                why = f"its program cannot be run ({error.strerror})"
            self.end(f"cannot be started: {why}", Reason.UPSTREAM_UNREACHABLE)
        self._writable.set()

    def end(self, what: str, reason: Reason = Reason.UPSTREAM_CUT) -> None:
        if self._fault is not None:
            return
        self._cause = f"Server `{self._host.name}` {what}."
        self._fault = UpstreamFault(reason, self._cause)
        self._timer.cancel()
        self._writable.set()
        if self.process is not None:
            self.process.end()
        self._on_end()
        for channel in list(self.channels):
            channel.finish(self._fault if channel.awaited else None)

    def line_received(self, line: bytes) -> None:
        with suppress(ValueError, RecursionError):  # Servers print banners and logs among their messages.
            for message in messages(line):
                if "jsonrpc" in message.members:
                    self._route(message)

    def stderr_received(self, line: bytes) -> None:
        text = line.decode(errors="replace").rstrip()
        for secret in self._host.secrets:
            text = text.replace(secret, "(secret)")
        if text and self._host.quote_stderr:
            self._stderr.append(printable(text.strip()[:200]))
        elif text:
            log(logging.INFO, "child_stderr", server=self._host.name, line=text)

    def writing_resumed(self) -> None:
        self._writable.set()

    def process_failed(self, what: str) -> None:
        if not self._host.quote_stderr:
            log(logging.WARNING, "child_failed", server=self._host.name, detail=f"It {what}.")
        if self._established or not self._only_greeted:
            self.end(f"{what} before it had answered")
            return
        if self._host.quote_stderr:
            why = f"Its stderr ends: {' | '.join(self._stderr)}" if self._stderr else "It wrote nothing to stderr"
        else:
            why = "The operator can see why with `sidecar check` or `log_stderr`"
        self.end(f"{what} as it started. {why.rstrip('.')}", Reason.UPSTREAM_UNREACHABLE)

    async def _ready(self) -> None:
        """Return when the process runs and has room for more input. Until then nothing has been sent."""
        if self._fault is None and self.process is not None and self.process.writable:
            return
        self._waiting += 1
        try:
            async with asyncio.timeout(self._host.settings.timeout_s):
                while self._fault is None and not (self.process is not None and self.process.writable):
                    self._writable.clear()
                    await self._writable.wait()
        except TimeoutError:
            cause = f"Server `{self._host.name}` did not read its input within its `timeout_s`."
            raise UpstreamFault(Reason.UPSTREAM_UNREACHABLE, cause) from None
        finally:
            self._waiting -= 1
        if self._fault is not None:
            raise UpstreamFault(Reason.UPSTREAM_UNREACHABLE, self._cause)

    def _write(self, data: bytes, method: str | None) -> None:
        assert self.process is not None
        self.used = time.monotonic()
        self._only_greeted &= method in _OPENING_METHODS
        self.process.write(one_line(data))

    def _open(self, timeout_s: float | None) -> Channel:
        channel = Channel(self._changed, timeout_s)
        self.channels[channel] = None
        return channel

    def _changed(self, channel: Channel) -> None:
        # While a client is behind, stdout is left unread, so that the server waits as it would on a socket.
        if channel.full != (channel in self._full):
            self._full ^= {channel}
            if self.process is not None:
                self.process.set_reading(not self._full)
        if channel.done:
            del self.channels[channel]
            self.used = time.monotonic()
            self._closed(channel)
            self._end_if_unwanted()

    def _end_if_unwanted(self) -> None:
        if not (self._established or self.channels or self._waiting):
            self.end("was not taken into use")

    def _schedule(self) -> None:
        """One timer watches all of a child's limits, so a request needs none of its own."""
        settings = self._host.settings
        period_s = max(0.01, min(1, settings.idle_s / 4, settings.timeout_s / 4))
        self._timer = asyncio.get_running_loop().call_later(period_s, self._tick)

    def _tick(self) -> None:
        self._schedule()
        now, name, settings = time.monotonic(), self._host.name, self._host.settings
        for channel in list(self.channels):
            if channel.full and now - channel.taken > min(_STALL_S, settings.timeout_s):
                cause = f"The client stopped reading, and held up server `{name}`."
                channel.finish(UpstreamFault(Reason.UPSTREAM_CUT, cause))
            elif self._full:
                channel.heard = now  # The silence is not the server's.
            elif channel.timeout_s is not None and now - channel.heard > channel.timeout_s:
                channel.finish(timed_out(name, channel.timeout_s))
            elif now - channel.taken > _KEEP_ALIVE_S:
                channel.wake()
        if not (self.channels or self._waiting) and now - self.used > settings.idle_s:
            self.end("was idle")
        self._end_if_unwanted()
