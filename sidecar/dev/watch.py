"""`sidecar dev`: the stack in front of the user's server, until a signal stops it."""

from sidecar.dev.stack import Stack, Wanted, stack_for
from sidecar.dev.terminal import Feed, event, say, show_clients, show_places
from sidecar.policy.patterns import names_tool
from sidecar.policy.reasons import Reason
from sidecar.protocol.text import counted
from sidecar.proxy.client.probe import list_tools
from sidecar.proxy.errors import Refusal
from sidecar.proxy.logs import spawn
from sidecar.proxy.server import stop_signals


async def watch(wanted: Wanted, feed: Feed) -> None:
    stop, hurry = stop_signals()
    async with stack_for(wanted, hurry) as stack:
        feed.follow(stack)
        say(f"Sidecar is in front of `{wanted.name}`. Connect a client:", "")
        show_clients(stack)
        show_places(stack)
        say("Ready. Calls appear below. Ctrl-C stops.", bold=True)
        # A command may have to install itself first, so nothing waits for this.
        trial = spawn(_try_server(stack))
        await stop.wait()
        trial.cancel()
    say("", f"Stopped. The next start finds its history and policy in {wanted.folder}.")


async def _try_server(stack: Stack) -> None:
    wanted = stack.wanted
    try:
        listed = await list_tools(wanted.name, stack.service.local)
    except Refusal as refusal:
        cause = refusal.message.removesuffix(refusal.reason.advice).strip()
        event("warning", f"{cause} {_fix(wanted, refusal.reason)}")
        return
    tools = [str(tool.get("name")) for tool in listed if isinstance(tool, dict)]
    event("server", f"`{wanted.name}` answers, with {counted(len(tools), 'tool')}")
    for option, patterns in (("--allow", wanted.quick.allow), ("--ask", wanted.quick.ask)):
        for pattern in patterns:
            if not any(names_tool([pattern], wanted.name, tool) for tool in tools):
                event("warning", f"`{option} {pattern}` matches none of them. Give one glob to each {option}.")


def _fix(wanted: Wanted, reason: Reason) -> str:
    if wanted.server.command:
        return "Check the command. It gets only the variables that `--env NAME` passes on."
    if reason is not Reason.UPSTREAM_UNAUTHORIZED:
        return "Check that it is running, and that the URL is its MCP endpoint. Sidecar stays up."
    if wanted.server.credential:
        return "Check the variable that `--credential-env` names."
    return "Give its token with `--credential-env NAME`, or have your client send that instead of our headers."
