"""What the load generator sends."""

import json
from dataclasses import dataclass

REVISION = "2026-07-28"
STATELESS = {"io.modelcontextprotocol/protocolVersion": REVISION, "io.modelcontextprotocol/clientCapabilities": {}}


@dataclass(frozen=True)
class Workload:
    """A request whose reply repeats its `text` argument. load.lua puts a new number in place of each @ID@."""

    method: str
    name: str = "echo"
    padding_bytes: int = 0
    """Asks for so much more text in the reply."""
    streamed: bool = False
    """Asks for the reply as an event stream."""

    def headers(self) -> dict[str, str]:
        return {
            "Content-Type": "application/json",
            "Accept": "application/json, text/event-stream",
            "MCP-Protocol-Version": REVISION,
            "Mcp-Method": self.method,
            "Mcp-Name": self.name,
        }

    def body(self) -> str:
        wishes = {"padding_bytes": self.padding_bytes, "streamed": self.streamed}
        arguments = {"text": "call-@ID@-text"} | {name: wish for name, wish in wishes.items() if wish}
        params = {"name": self.name, "arguments": arguments, "_meta": STATELESS}
        return _template({"jsonrpc": "2.0", "id": "@ID@", "method": self.method, "params": params})


class ModelStream(Workload):
    """A chat completion whose reply is a stream of 2,000 events."""

    def headers(self) -> dict[str, str]:
        return {"Content-Type": "application/json"}

    def body(self) -> str:
        asked = {"model": self.name, "id": "@ID@", "stream": True, "messages": [{"content": "call-@ID@-text"}]}
        return _template(asked)


def _template(message: object) -> str:
    return json.dumps(message, separators=(",", ":")).replace('"@ID@"', "@ID@")


MODEL_STREAM = ModelStream("chat", padding_bytes=250_000)
TOOL_CALL = Workload("tools/call")
STREAMED = Workload("tools/call", streamed=True)
LARGE = Workload("tools/call", padding_bytes=2**20)
LARGE_STREAMED = Workload("tools/call", padding_bytes=2**20, streamed=True)
PROMPT = Workload("prompts/get")
SPREAD = Workload("tools/call", name="tool@AGENT@_@TOOL@")
