import json
import random
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import msgspec
import pytest
import trustme

from sidecar.policy.document import BasePolicy, ToolAllowlist
from sidecar.policy.fields import Secret
from sidecar.settings import shape
from sidecar.settings.load import MAX_FILE_BYTES, SettingsError, load

DIGEST = "ab" * 32
VALID = f"""\
servers:
  main:
    url: http://127.0.0.1:1/mcp
mode: enforced
keys:
  ci: {{sha256: {DIGEST}}}
agents:
  bot: {{key: ci}}
policies:
  - name: tools
    type: tool_allowlist
    allowed_tools: ["read_*"]
"""
SERVER = "servers:\n  main:\n    url: http://127.0.0.1:1/mcp\n    "
COMMAND = "servers:\n  main:\n    command: [npx, -y, 8080]\n    "


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "sidecar.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load(tmp_path / "sidecar.yaml", **options)

    return read


@pytest.fixture
def refusal(read, tmp_path):
    """The message for a wrong file, from its line number on."""

    def refusal(text):
        with pytest.raises(SettingsError) as caught:
            read(text)
        place, _, message = str(caught.value).partition(":")
        assert place == str(tmp_path / "sidecar.yaml")
        assert "\n" not in message
        return message

    return refusal


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + VALID,
        VALID.replace("\n", "\r\n"),
        VALID.replace("\n", "  \n\n"),
        f"---\n{VALID}---\n",
        VALID.replace("mode: enforced", "mode:\tenforced\t# é"),
        VALID + "outbound:\nallowed_hosts:\ndefault_server: null\n",
    ],
    ids=["bom", "crlf", "blank lines", "document markers", "tabs between words", "empty sections"],
)
def test_harmless_differences_give_the_same_settings(read, text):
    assert read(text).settings == read(VALID).settings


@pytest.mark.parametrize("style", [{}, {"ensure_ascii": False}, {"indent": "\t"}, {"separators": (",", ":")}])
def test_json_is_read_as_json_reads_it(read, style):
    words = ["😀", "\\😀", r"\ud83d\ude00", "a \u2028 b", "é/"]
    text = json.dumps({"servers": {"main": {"command": words}}}, **style)
    assert read(f"\t{text}\n\t\n").settings.servers["main"].command == tuple(words)


def test_words_and_digits_are_read_as_the_setting_needs(read):
    settings = read(f"mode: off\ntenant: 007\ndrain_s: 1.5\nagents:\nkeys:\n  no: {{sha256: {'1' * 64}}}").settings
    assert (settings.mode, settings.tenant, settings.drain_s, settings.agents) == ("off", "007", 1.5, {})
    assert settings.keys["no"].sha256 == "1" * 64


@pytest.mark.parametrize(
    ("written", "meant"),
    [("2030-01-31", datetime(2030, 1, 31)), ("2030-01-31 18:00:00+01:00", datetime(2030, 1, 31, 17, tzinfo=UTC))],
)
def test_expiry_is_a_date_or_a_time(read, written, meant):
    assert read(f"keys: {{ci: {{sha256: {DIGEST}, expires: {written}}}}}").settings.keys["ci"].expires == meant


def test_own_keys_beat_merged_ones_and_earlier_merges_beat_later(read):
    servers = read(
        "servers:\n  a: &a {url: 'http://a', timeout_s: 1}\n  b: &b {url: 'http://b', timeout_s: 2, open_paths: [/x]}\n"
        "  c: {url: 'http://c', <<: [*a, *b]}\n  d: *a"
    ).settings.servers
    assert (servers["c"].url, servers["c"].timeout_s, servers["c"].open_paths) == ("http://c", 1, ("/x",))
    assert servers["d"] == servers["a"]


MISTAKES = [
    ("", "1: the file holds no settings"),
    ("- mode", "1: this must be `name: value` pairs"),
    ("mode: off\nlisen: a:1", "2: lisen: unknown key. Did you mean `listen`?"),
    (SERVER + "timeout: 3", "4: servers.main.timeout: unknown key. Did you mean `timeout_s`?"),
    ("Mode: off", "1: Mode: keys are lower case. Write `mode`."),
    ("mode: Enforced", "1: mode: this value is lower case. Write `enforced`."),
    ("mode: on", "1: mode: this must be `enforced`, `off` or `permissive`."),
    ("mode: off\n\nmode: enforced", "3: this key is a duplicate of the one on line 1"),
    ("servers:\n\tmain: {}", "2: this line holds a tab"),
    ("tenant: a\nmode:\xa0off\nlisten: a:1", "2: this line holds a no-break space"),
    ("mode:\xa0off\n\nlisten: a:1", "1: this line holds a no-break space"),
    ("```yaml\nmode: off\n```", "1: this line is a Markdown fence"),
    ("mode: off\ntenant:acme\nlisten: a:1", "2: this is not `name: value`"),
    ("mode: off\ntenant: 'acme\nlisten: a:1", "2: a quote that opens here is not closed"),
    ("mode: off\nallowed_hosts: [a\nlisten: a:1", "2: the brackets here are not complete"),
    ("mode: off\n  tenant: a", "2: this is not valid YAML. Check the indentation"),
    ("tenant: >-\n \n   a b", "1: tenant: this must be a name"),
    ("mode: off\n---\nmode: enforced", "3: a second YAML document"),
    ("mode: off\ntenant: \x1b", "2: this line holds a control character"),
    ("# ééééééééé\n\x1b\n\n\n", "2: this line holds a control character"),
    ("# ééééééééé\nallowed_hosts: [a, ::1]", "2: between brackets, put quotes"),
    ('state_dir: "a\\0"', "1: state_dir: this holds a control character"),
    ('mode: off\ntenant: "\\ud83d\\ude00"', "2: this escape is not a whole character"),
    ("mode: off\noutbound: {no_proxy:[a]}", "2: between brackets, put a space after"),
    ("mode: off\ntenant: &a.b c", "2: YAML reads `&` as an anchor"),
    ('{"tenant": "\\ud83d\\ude00",\n"tenant": "a"}', "2: this key is a duplicate"),
    ('state_dir: "C:\\data"', "1: a backslash in double quotes"),
    ("tenant: !env TENANT", "1: YAML reads `!` as a tag"),
    ("tenant: {{ tenant }}", "1: a name must be plain text"),
    (b"mode: off\n# caf\xe9", "2: the file is not UTF-8"),
    ("anonymous: yes", "1: anonymous: this must be `true` or `false`"),
    ("drain_s: 30s", "1: drain_s: this must be a number with no unit, more than 0"),
    ("drain_s: nan", "1: drain_s: this must be a number"),
    ("max_sessions: 0", "1: max_sessions: this must be a whole number"),
    ("tls:", "1: tls: this is empty"),
    ("servers:\n  main:", "2: servers.main: `url` or `command` is missing"),
    (SERVER + "command: [a]", "4: servers.main.command: a server has a `url` or a `command`, never both"),
    (SERVER + "env: {A: b}", "4: servers.main.env: this is only for a server with a `command`"),
    (SERVER + "max_children: 1", "4: servers.main.max_children: this is only for a server with a `command`"),
    (COMMAND + "credential: {env: A}", "4: servers.main.credential: this is only for a server with a `url`"),
    (COMMAND + "open_paths: [/a]", "4: servers.main.open_paths: this is only for a server with a `url`"),
    (COMMAND + "env: {A=b: c}", "4: servers.main.env: a variable's name holds only"),
    (COMMAND + "env: {A: {env: NOT_SET}}", "4: servers.main.env.A.env: the variable `NOT_SET` is not set"),
    ("servers: {a: {command: npx -y server}}", "1: servers.a.command: this must be a list"),
    ("servers: {a: {command: []}}", "1: servers.a.command: this is empty"),
    ("servers: {a: {command: ['']}}", "1: servers.a.command[0]: this is empty"),
    ("keys:\n  my key: {}", "2: keys.my key: this must be a name"),
    ("keys:\n  ci: {sha256: abc}", "2: keys.ci.sha256: this must be 64 hex digits"),
    (f"keys:\n  ci: {{sha256: {DIGEST}, expires: 01/02/2030}}", "2: keys.ci.expires: this must be a date"),
    (VALID.replace("    type: tool_allowlist\n", ""), "10: policies[0]: `type` is missing"),
    (VALID.replace("tool_allowlist", "allowlist"), "11: policies[0].type: this must be `tool_allowlist`"),
    (VALID.replace('"read_*"', "*"), "12: YAML reads `*` as an alias"),
    (VALID.replace('"read_*"', "*_file"), "12: YAML reads `*` as an alias"),
    (VALID.replace('"read_*"', "\u201cread_*\u201d"), "12: policies[0].allowed_tools[0]: curly quotes"),
    (VALID.replace('"read_*"', ""), "12: policies[0].allowed_tools: this is empty"),
    (VALID + "    agents:", "13: policies[0].agents: this is empty"),
    (VALID + "    agents: null", "13: policies[0].agents: this is empty"),
    (VALID + "    agents: []", "13: policies[0].agents: this is empty"),
    (VALID + "    agents: bot", "13: policies[0].agents: this must be a list"),
    (VALID + "    agents:\n    - bot\n    - bto", "15: policies[0].agents[1]: `bto` is not in `agents`"),
    (VALID.replace("key: ci", "key: cd"), "8: agents.bot.key: no key has this name"),
    (VALID.replace("main:", "a__b:"), "2: servers.a__b: a server's name cannot hold `__`"),
    (VALID.replace("main:", "a_:"), "2: servers.a_: a server's name cannot hold `__` or end in `_`"),
    (VALID + "default_server: other", "13: default_server: no server has this name"),
    *(
        (f"servers: {{a: {{url: '{url}'}}}}", "1: servers.a.url: this must be an http or https URL")
        for url in ("localhost:3000/mcp", "ftp://a", "http:///mcp", "http://a:x", "http://a/b c", "http://a..b")
    ),
    ("servers: {a: {url: 'http://me@a'}}", "1: servers.a.url: a URL cannot hold a user name"),
    ("servers: {a: {url: 'http://a/#'}}", "1: servers.a.url: a URL cannot hold a fragment"),
    ("public_url: https://a?b", "1: public_url: this URL cannot hold a query"),
    ("outbound: {proxy: 'a:3128'}", "1: outbound.proxy: this must be a URL"),
    *(
        (f"listen: '{address}'", "1: listen: this must be HOST:PORT")
        for address in ("8080", ":8080", "a:65536", "::1:80", "127.0.0.256:80", "http://a:80")
    ),
    ("admin_listen: 127.0.0.1:8080", "1: admin_listen: this is the same address"),
    ("allowed_hosts: ['https://a']", "1: allowed_hosts[0]: this must be one host name"),
    *(
        (f"allowed_origins: ['{origin}']", "1: allowed_origins[0]: this must be scheme://host[:port]")
        for origin in ("*", "https://*.a", "https://a/", "https://a:99999", "a.example.com", "null")
    ),
    (SERVER + "open_paths: [health]", "4: servers.main.open_paths[0]: this must be an exact path"),
    (SERVER + "open_paths: ['/a?b']", "4: servers.main.open_paths[0]: this must be an exact path"),
    (SERVER + "open_paths: [/mcp]", "4: servers.main.open_paths[0]: this is the server's MCP endpoint"),
    (SERVER + "open_paths: [/a, /mcp/]", "4: servers.main.open_paths[1]: this is the server's MCP endpoint"),
    (SERVER + "credential_header: X-Key", "4: servers.main.credential_header: there is no `credential`"),
    (SERVER + "credential_header: 'X-Key: a'", "4: servers.main.credential_header: this must be a header's name"),
    (SERVER + "credential_header: Connection", "4: servers.main.credential_header: this header has another job"),
    (
        SERVER + "credential: {env: A}\n    forward_authorization: true",
        "5: servers.main.forward_authorization: this and `credential` both need",
    ),
    (SERVER + "credential: {}", "4: servers.main.credential: a secret needs exactly one source"),
    (SERVER + "credential: {env: A, file: b}", "4: servers.main.credential: a secret needs exactly one source"),
    (SERVER + "credential: {env: NOT_SET}", "4: servers.main.credential.env: the variable `NOT_SET` is not set"),
    (SERVER + "credential: {file: absent}", "4: servers.main.credential.file: the file cannot be read"),
    ("outbound: {ca_file: absent}", "1: outbound.ca_file: the file cannot be read"),
    ("outbound: {ca_file: sidecar.yaml}", "1: outbound.ca_file: the file holds no certificate"),
]


@pytest.mark.parametrize(("text", "message"), MISTAKES, ids=[message for _, message in MISTAKES])
def test_mistake_is_reported_with_its_line_and_cause(refusal, text, message):
    assert refusal(text).startswith(message)


@pytest.mark.parametrize(
    "template",
    [
        SERVER + "credential: SECRET",
        SERVER + "credential: {SECRET}",
        SERVER + "credential: {env: SECRET}",
        SERVER + "credential: {file: SECRET}",
        SERVER + "credential: 'SECRET",
        SERVER + "credential: *SECRET",
        SERVER + "credential: !SECRET",
        SERVER + "credential: a\n    credential: SECRET",
        SERVER + "token: SECRET",
        COMMAND + "env: {TOKEN=SECRET: a}",
        COMMAND + "env: [TOKEN=SECRET]",
        "servers: {a: {url: 'https://me:SECRET@a'}}",
        "keys: {ci: SECRET}",
        "keys: {ci: {sha256: SECRET}}",
        "agents: {bot: {key: SECRET}}",
    ],
)
def test_value_is_never_echoed(refusal, template):
    assert "hunter2" not in refusal(template.replace("SECRET", "hunter2"))


@pytest.mark.parametrize("secret", ["sck_short", "ghp_aBcDeFgHiJkLmNoPqRsT", "0123456789abcdef0123"])
@pytest.mark.parametrize("template", [VALID + "    keys: [SECRET]", "keys: {SECRET: {}}"], ids=["filter", "name"])
def test_token_in_place_of_a_name_is_not_echoed(refusal, template, secret):
    assert secret not in refusal(template.replace("SECRET", secret))


def test_secrets_are_stripped_and_stay_out_of_reprs(read, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", " from-env\n")
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbffrom-file\r\n")
    loaded = read(SERVER + "credential: {env: TOKEN}\n  other: {url: 'http://a', credential: {file: token}}")
    assert [loaded.secrets[s.credential] for s in loaded.settings.servers.values()] == ["from-env", "from-file"]
    assert "from-" not in repr(loaded)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(" \n", "is empty"), ("a\nb", "cannot go in a header"), ("é", "cannot go in a header"), ("a" * 40_000, "limit")],
    ids=["blank", "two lines", "not ascii", "huge"],
)
def test_secret_must_fit_a_header(refusal, tmp_path, content, cause):
    (tmp_path / "token").write_bytes(content.encode())
    assert cause in refusal(SERVER + "credential: {file: token}")


def test_command_takes_words_as_text_and_variables_as_text_or_secrets(read, tmp_path):
    (tmp_path / "token").write_text("from-file")
    loaded = read(COMMAND + "cwd: work\n    env: {PORT: 80, DEBUG: true, NONE: '', TOKEN: {file: token}}")
    server, secret = loaded.settings.servers["main"], Secret(file=str(tmp_path / "token"))
    assert (server.command, server.cwd, loaded.folder) == (("npx", "-y", "8080"), str(tmp_path / "work"), tmp_path)
    assert server.env == {"PORT": "80", "DEBUG": "true", "NONE": "", "TOKEN": secret}
    assert loaded.secrets == {secret: "from-file"}


def test_loading_without_secrets_reads_nothing_else(read):
    loaded = read(SERVER + "credential: {env: NOT_SET}\ntls: {cert_file: a, key_file: b}", secrets=False)
    assert (loaded.settings.servers["main"].credential, loaded.secrets) == (Secret(env="NOT_SET"), {})


def test_paths_start_at_the_links_folder_not_its_targets(tmp_path, monkeypatch):
    (tmp_path / "mount/..data").mkdir(parents=True)
    (tmp_path / "mount/..data/sidecar.yaml").write_text(SERVER + "credential: {file: token}")
    (tmp_path / "mount/sidecar.yaml").symlink_to("..data/sidecar.yaml")
    monkeypatch.chdir(tmp_path)
    settings = load(Path("mount/sidecar.yaml"), secrets=False).settings
    assert settings.state_dir == str(tmp_path / "mount/.sidecar")
    assert settings.servers["main"].credential.file == str(tmp_path / "mount/token")


def test_tls_key_must_belong_to_its_certificate(read, refusal, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.private_key_pem.write_to_path(tmp_path / "other.pem")
    issued = authority.issue_cert("localhost")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    issued.private_key_pem.write_to_path(tmp_path / "key.pem")
    text = "outbound: {ca_file: ca.pem}\ntls:\n  cert_file: cert.pem\n  key_file: "
    assert read(text + "key.pem").settings.tls.key_file == str(tmp_path / "key.pem")
    assert refusal(text + "other.pem").startswith("4: tls.key_file: this must be the key of `cert_file`")


def test_size_depth_and_aliases_are_bounded(refusal):
    assert "larger than the limit" in refusal("#" * (MAX_FILE_BYTES + 1))
    assert "nested more than" in refusal("servers: " + "[" * 100)
    assert "no anchor above" in refusal("servers: &a {main: *a}")
    laughs = "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(20))
    assert "with its aliases written out" in refusal("a0: &a0 ha\n" + laughs)
    assert "with its aliases written out" in refusal(f"allowed_hosts: [&a {'a' * 50_000}{', *a' * 1000}]")


def test_policy_type_selects_the_fields_that_are_checked(refusal, monkeypatch):
    class Pace(BasePolicy, frozen=True, kw_only=True, tag="pace"):
        calls: Annotated[int, msgspec.Meta(ge=1)]

    class Wider(msgspec.Struct):
        policies: tuple[ToolAllowlist | Pace, ...]

    monkeypatch.setattr(shape, "_SETTINGS", msgspec.inspect.type_info(Wider))
    assert "must be `tool_allowlist` or `pace`" in refusal("policies: [{name: a, type: x}]")
    assert "Did you mean `calls`?" in refusal("policies: [{name: a, type: pace, cals: 1}]")
    assert "at least 1" in refusal("policies: [{name: a, type: pace, calls: 0}]")


def test_damaged_file_loads_or_gives_a_line(read):
    rng = random.Random(1)
    refused = 0
    for _ in range(300):
        text = list(VALID)
        for _ in range(rng.randint(1, 3)):
            text[rng.randrange(len(text))] = rng.choice(["", "<<: ", *"\n\t :-[]{}&*!|>'\"%@#,?\\~"])
        try:
            read("".join(text))
        except SettingsError as error:
            assert str(error).split(":")[1].isdigit()
            refused += 1
    assert refused > 200
