"""The real OpenAI and Anthropic packages, through the real command, against mocks of the providers' wire formats."""

import json
import random
import signal

import anthropic
import openai
import pytest

from sidecar.policy.prices import Price, cost_micros
from sidecar.protocol.models import read_reply
from sidecar.protocol.outcome import Outcome, Tokens
from tests.collector.rig import ADMIN_TOKEN
from tests.harness import KEY, cli, settings_for, wait_for
from tests.wire import END, SSE, answer, begin, call, chunk, event, hang, outcome_of, response, result, send

ASK = [{"role": "user", "content": "secret-prompt"}]
CHAT_USAGE = {"prompt_tokens": 100, "completion_tokens": 10, "prompt_tokens_details": {"cached_tokens": 40}}
RESPONSE = {
    "object": "response",
    "status": "completed",
    "error": None,
    "output": [],
    "usage": {"input_tokens": 100, "output_tokens": 10, "input_tokens_details": {"cached_tokens": 40}},
}
MESSAGE_USAGE = {"input_tokens": 60, "cache_read_input_tokens": 40, "cache_creation_input_tokens": 0}
MESSAGE = {"type": "message", "role": "assistant", "content": [], "usage": MESSAGE_USAGE | {"output_tokens": 1}}
WHOLE = {
    "completions": {"choices": [{"message": {"role": "assistant", "content": "hi"}}], "usage": CHAT_USAGE},
    "responses": RESPONSE,
    "embeddings": {"data": [{"embedding": [0.5], "index": 0}], "usage": {"prompt_tokens": 8}},
    "messages": MESSAGE | {"usage": MESSAGE_USAGE | {"output_tokens": 10}},
    "models": {"data": [{"id": "good"}]},
}


def typed(*events):
    return [b"event: %b\n%b" % (data["type"].encode(), event(data)) for data in events]


PLACE = {"output_index": 0, "content_index": 0, "sequence_number": 0}
STREAMS = {
    "completions": [
        *[event({"choices": [{"delta": {"content": "hi"}}], "usage": None})] * 300,
        event({"choices": [], "usage": CHAT_USAGE}),
        b"data: [DONE]\n\n",
    ],
    "responses": typed(
        {"type": "response.created", "response": RESPONSE | {"status": "in_progress", "usage": None}},
        {"type": "response.output_item.added", "output_index": 0, "item": {"type": "message", "content": []}},
        {"type": "response.content_part.added", "part": {"type": "output_text", "text": ""}} | PLACE,
        *[{"type": "response.output_text.delta", "delta": "hi", "item_id": "m", "logprobs": []} | PLACE] * 300,
        {"type": "response.output_item.done", "output_index": 0, "item": {"type": "message", "content": []}},
        {"type": "response.completed", "response": RESPONSE | {"instructions": "x" * 50_000}},
    ),
    "messages": typed(
        {"type": "message_start", "message": MESSAGE},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        *[{"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "hi"}}] * 300,
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 10}},
        {"type": "message_stop"},
    ),
}
PRICES = {"go*": {"input": 2.5, "cached": 1.25, "output": 10}, "*": {"input": 99}}
MODELS = {"name": "models", "type": "model_allowlist", "allowed_models": ["good", "llm__free"]}


def provide(seen, events=None):
    route = seen.line.split()[1].rpartition("/")[2]
    if route == "mcp":
        return answer(seen)
    if seen.body and seen.json.get("stream"):
        return [SSE, *map(chunk, STREAMS[route][:events]), None if events else END]
    return response(WHOLE[route])


@pytest.fixture
def settings(server, monkeypatch):
    monkeypatch.setenv("PROVIDER_KEY", "stored")
    server.script = provide
    url = server.url.replace("/mcp", "/v1")
    settings = settings_for(server.url, providers={"llm": {"url": url, "credential": {"env": "PROVIDER_KEY"}}})
    settings["providers"]["llm"]["prices"] = PRICES
    settings["policies"].append(MODELS)
    return settings


def clients(sidecar, key=KEY, **options):
    options |= {
        "base_url": f"{sidecar.base}/models/llm",
        "api_key": key,
        "default_headers": {"X-Wardin-Agent-Id": "bot"},
    }
    return openai.OpenAI(**options), anthropic.Anthropic(**options)


def asks(sidecar, **options):
    gpt, claude = clients(sidecar, **options)
    return [
        (openai, lambda **more: gpt.chat.completions.create(messages=ASK, **more)),
        (openai, lambda **more: gpt.responses.create(input="secret-prompt", **more)),
        (anthropic, lambda **more: claude.messages.create(messages=ASK, max_tokens=9, **more)),
    ]


def used(receipt):
    return [receipt[field] for field in ("input_tokens", "output_tokens", "cached_tokens", "cost_micros")]


def test_calls_are_metered_streaming_or_not(run_sidecar, settings, server):
    sidecar = run_sidecar(settings)
    for _, ask in asks(sidecar):
        assert ask(model="good").usage is not None
        assert len(list(ask(model="good", stream=True))) > 300
    gpt = clients(sidecar)[0]
    gpt.embeddings.create(model="good", input="secret-prompt")
    gpt.chat.completions.create(model="free", messages=ASK)
    assert [model.id for model in gpt.models.list()] == ["good"]
    outcomes = sidecar.receipts("outcome", 8)
    expected = [[100, 10, 40, 300]] * 4 + [[60, 10, 40, 300]] * 2 + [[8, None, None, 20], [100, 10, 40, None]]
    assert (list(map(used, outcomes)), set(map(outcome_of, outcomes))) == (expected, {("PASS", "result", True)})
    assert [outcome["input_includes_cached"] for outcome in outcomes] == [True] * 4 + [False] * 2 + [True] * 2
    sent = {(seen.line.split()[1], seen.header("Authorization"), seen.header("X-Api-Key")) for seen in server.seen}
    bearer = {
        (f"/v1/{path}", "Bearer stored", None) for path in ("chat/completions", "responses", "embeddings", "models")
    }
    assert sent == bearer | {("/v1/messages", None, "stored")}
    assert "secret-prompt" not in str(sidecar.receipts())
    assert 'sidecar_model_cost_micros_total{agent="bot",provider="llm"} 1820.0' in sidecar.metrics()


def test_stream_helpers_work_and_an_error_in_a_stream_is_a_failure(run_sidecar, settings, server):
    settings["providers"]["llm"]["url"] = server.base
    sidecar = run_sidecar(settings)
    gpt, claude = clients(sidecar)
    gpt.base_url = f"{sidecar.base}/models/llm/v1"
    with gpt.responses.stream(model="good", input="hi") as stream:
        assert stream.get_final_response().usage.output_tokens == 10
    advisor = {"type": "advisor_20260301", "name": "advisor", "model": "good"}
    with claude.beta.messages.stream(model="good", messages=ASK, max_tokens=9, tools=[advisor]) as stream:
        assert stream.get_final_text() == "hi" * 300
    assert [seen.line.split()[1] for seen in server.seen] == ["/v1/responses", "/v1/messages"]

    failure = typed({"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}})
    for (sdk, ask), events in zip(asks(sidecar), STREAMS.values(), strict=True):
        server.script = lambda seen, events=events: [SSE, chunk(b"".join([*events[:9], *failure, events[-1]])), END]
        with pytest.raises(sdk.APIError, match="Overloaded"):
            list(ask(model="good", stream=True))
    outcomes = sidecar.receipts("outcome", 5)
    assert list(map(used, outcomes[:2])) == [[100, 10, 40, 300], [60, 10, 40, 300]]
    assert [outcome_of(receipt)[1] for receipt in outcomes[2:]] == ["provider_error"] * 3


def test_each_sdk_raises_its_own_exception(run_sidecar, settings, server):
    settings["policies"].append({"name": "pace", "type": "rate_limit", "calls": 1, "per_s": 600})
    sidecar = run_sidecar(settings)
    send(sidecar.url, call())
    for (sdk, ask), (_, stranger) in zip(asks(sidecar, max_retries=0), asks(sidecar, key="wrong"), strict=True):
        with pytest.raises(sdk.PermissionDeniedError, match="allows you the model `other`"):
            ask(model="other", stream=True)
        with pytest.raises(sdk.RateLimitError):
            ask(model="good")
        with pytest.raises(sdk.AuthenticationError):
            stranger(model="good")
    assert len(server.seen) == 1


def test_cut_call_is_unknown_and_never_repeated(run_sidecar, settings, server):
    sidecar = run_sidecar(settings)
    for sdk, ask in asks(sidecar):
        server.script = lambda seen: provide(seen, events=5)
        with pytest.raises(Exception, match=r"(?i)incomplete|connection"):
            list(ask(model="good", stream=True))
        server.script = lambda seen: None
        with pytest.raises(sdk.InternalServerError, match="may have run"):
            ask(model="good")
    server.script = hang
    held = begin(f"{sidecar.base}/models/llm/responses", {"model": "good"})
    wait_for(lambda: len(server.seen) == 7)
    sidecar.stop(signal.SIGKILL)
    held.close()
    outcomes = sidecar.start().receipts("outcome", 7)
    assert [outcome_of(receipt)[1] for receipt in outcomes] == ["cut"] * 6 + ["sidecar_crashed"]
    assert [receipt["input_tokens"] for receipt in outcomes] == [None] * 4 + [60, None, None]
    assert {(receipt["output_tokens"], receipt["cost_micros"]) for receipt in outcomes} == {(None, None)}


@pytest.mark.usefixtures("quick_reloads")
def test_nothing_ungoverned_gets_the_credential(run_sidecar, settings, server):
    sidecar = run_sidecar(settings)
    for path, body, status in [
        *(
            (path, {"model": "good"}, 404)
            for path in ("/v1/files", "/v1/messages/batches", "/responses/../batches", "")
        ),
        ("/responses", None, 404),
        ("/responses?model=other", {"model": "good"}, 400),
        ("/responses", {"model": "good", "Model": "other"}, 400),
        ("/responses", {"model": "good", "models": ["other"]}, 400),
        ("/messages", {"model": "good", "tools": [{"type": "advisor_20260301", "model": "other"}]}, 400),
        ("/messages", {"model": "good", "Tools": [{"Model": "other"}]}, 400),
        ("/responses", b'{"model":"other","model":"good"}', 400),
        ("/responses", {}, 400),
    ]:
        assert send(f"{sidecar.base}/models/llm{path}", body).status == status
    assert (send(f"{sidecar.base}/mcp/servers/llm", call()).status, server.seen) == (404, [])
    settings["policies"].remove(MODELS)
    sidecar.reload(settings)
    assert send(f"{sidecar.base}/models/llm/responses", {"model": "good"}).status == 403


def test_one_loop_is_one_session_in_the_collectors_log(run_sidecar, make_collector, settings, tmp_path, monkeypatch):
    collector = make_collector().start()
    monkeypatch.setenv("SIDECAR_COLLECTOR", collector.url)
    monkeypatch.setenv("SIDECAR_TOKEN", ADMIN_TOKEN)
    settings["providers"]["llm"]["share_with"] = ["*"]
    (tmp_path / "fleet.yaml").write_text(json.dumps(settings))
    assert cli("apply", tmp_path / "fleet.yaml").returncode == 0
    monkeypatch.setenv("POD_TOKEN", collector.tenant("acme").role("sidecar").token)
    own = {field: settings[field] for field in ("listen", "admin_listen", "tenant", "servers")}
    sidecar = run_sidecar(own | {"collector": {"url": collector.url, "token": {"env": "POD_TOKEN"}}})
    ask = asks(sidecar)[0][1]
    ask(model="good")
    assert send(sidecar.url, call()).json == result()
    ask(model="good")
    assert (sidecar.stop(), sidecar.verify().returncode) == (0, 0)
    found = json.loads(cli("receipts", "--json").stdout)
    assert [(row["kind"], row["cost_micros"]) for row in found] == [
        ("model_call", 300),
        ("tool_call", 0),
        ("model_call", 300),
    ]
    assert len({row["session"] for row in found}) == 1


def test_stream_cut_anywhere_is_never_a_result():
    chance = random.Random(4)
    for events in STREAMS.values():
        for newline in (b"\n", b"\r\n"):
            stream = b"".join(events).replace(b"\n", newline)
            assert (read_reply(stream, 200, True).outcome, read_reply(stream, 200, True).tokens.output) == (
                "result",
                10,
            )
            for end in chance.sample(range(len(stream) - 2), 100):
                assert read_reply(stream[:end], 200, True).outcome is Outcome.UNANSWERED
    failed = b"".join([*STREAMS["completions"][:9], event({"error": {"message": "x"}}), b"data: [DONE]\n\n"])
    assert read_reply(failed, 200, True).outcome is Outcome.PROVIDER_ERROR


def test_cost_is_exact():
    assert cost_micros({"m": Price(input=0.1, output=0)}, "m", Tokens(10**12, 5), True) == 10**11
    assert cost_micros({"m": Price(input=1, output=1)}, "m", Tokens(1, 1, cache_write=1), True) is None


def test_every_billed_token_is_priced_once():
    details = {"cached_tokens": 40, "cache_write_tokens": 50}
    message = {"input_tokens": 10, "output_tokens": 1, "cache_read_input_tokens": 40, "cache_creation_input_tokens": 50}
    rounds = [message | {"type": kind} for kind in ("compaction", "message", "advisor_message")]
    for usage, cost in [
        ({"prompt_tokens": 100, "completion_tokens": 1, "prompt_tokens_details": details}, 1640),
        ({"input_tokens": 100, "output_tokens": 1, "input_tokens_details": details}, 1640),
        ({"prompt_tokens": 60, "completion_tokens": 1, "prompt_tokens_details": {"cache_write_tokens": 50}}, 1600),
        (message, 1640),
        (message | {"iterations": rounds}, 3 * 1640),
        (message | {"prompt_tokens": 100}, 1640),  # A router's reply, with both sets of names.
    ]:
        tokens = read_reply(json.dumps({"usage": usage}).encode(), 200, False).tokens
        assert cost_micros({"m": Price(input=10, output=500, cached=1, cache_write=20)}, "m", tokens, True) == cost


def test_placeholders_are_not_counts_and_keep_alives_hide_none():
    begun = {"status": "in_progress", "usage": {"input_tokens": 0, "output_tokens": 0}}
    assert read_reply(json.dumps(begun).encode(), 200, False).tokens == Tokens()
    assert read_reply(event({"type": "response.created", "response": begun}), 200, True).tokens == Tokens()
    for events in STREAMS.values():
        stream = b"".join([*events[:-1], b": keep-alive\n\n" * 1000, events[-1], b": bye\n\n" * 9])
        assert read_reply(stream, 200, True).tokens.output == 10


def test_our_key_never_reaches_a_provider_in_any_header(run_sidecar, settings, server):
    del settings["providers"]["llm"]["credential"]
    sidecar = run_sidecar(settings | {"anonymous": True, "mode": "permissive"})
    for headers in ({"Authorization": f"Bearer {KEY}", "X-Api-Key": "theirs"}, {"Api-Key": KEY}, {"Api-Key": "theirs"}):
        assert send(f"{sidecar.base}/models/llm/responses", {"model": "good"}, headers).status == 200
    assert (KEY in str([seen.headers for seen in server.seen]), server.seen[-1].header("api-key")) == (False, "theirs")
