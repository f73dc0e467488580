"""Hides secrets in arguments that a judge or a person is about to read.

What is hidden is not judged, and the agent chooses the keys. So as little as possible is hidden:

- Keys, structure, booleans and nulls always stay.
- Inside a text, only single words go, and none that holds a character with a meaning in a shell.
- Under a key like `token`, a value goes only if it can be a token. A sentence, path, URL or address stays,
  and so does a currency's symbol where the key may mean a currency.
- Under a key like `password`, any short line can be the secret, so it goes. The mark says if it had several words.

Every pattern takes time in proportion to the text.
"""

import re
import unicodedata
from enum import IntEnum
from functools import lru_cache
from typing import Any

MARK = "[REDACTED]"
MAX_PHRASE_CHARS = 256
MAX_NAME_CHARS = 128


class _Kind(IntEnum):
    PLAIN = 0
    TOKEN_OR_SYMBOL = 1
    TOKEN = 2
    PHRASE = 3


# These are tried on a name in lower case, without separators or digits.
_ABOUT_A_SECRET = re.compile(r"(?:name|id|arn|ref|file|path|dir|url|uri|type|length|policy|scope|version)s?\Z")
_PHRASE_NAME = re.compile(
    r"passw(?:or)?d|passphrase|passcode|secret(?!ar)|mnemonic|(?:seed|recovery)phrase"
    r"|(?:\A|db|user|smtp|admin)(?:pass|pwd)\Z|\A(?:pin|otp|totp|cvv|cvc|cardnumber)\Z"
)
_TOKEN_NAME = re.compile(
    r"(?:token|credential|creds|cookie|authorization|auth|bearer|jwt"
    r"|(?:api|access|private|priv|signing|encryption|master|account|license|subscription|session|ssh|auth)key)"
    r"s?(?:value|header|string|hex|pem)?\Z"
)
_CURRENCY_NAME = re.compile(
    r"(?:from|to|in|out|input|output|src|dst|source|dest|destination|target|buy|sell|base|quote|fee|gas|reward"
    r"|deposit|collateral)?tokens?"
)

# Such as `eth`, `USDC`, `wstETH`, `1INCH` and `USDC.e`: too short for a token, and with too few digits for a code.
_SYMBOL = re.compile(r"[A-Za-z]{1,5}|\d?[a-z]{0,3}[A-Z]{2,6}\d?(?:\.e)?")
_SETTING = re.compile(r"none|off|on|true|false|enabled|disabled|required|optional|basic|bearer|oauth2?", re.I)
_NO_SECRET = r"[/~$]|\.\.?/|[a-z][a-z0-9+]{1,15}://|0x[0-9a-f]{40}\b|[\w.+-]{1,64}@[\w-]{1,64}\.[a-z]"
_WORD = r"""[^\s"'`$;&|<>(){}\[\]\\,]++"""
_SCHEME = r"(?:bearer|basic|token|bot|apikey) ++"
_TOKEN = re.compile(rf"(?:{_SCHEME})?(?!{_NO_SECRET})[^\s`;|<>()]++|[\w.-]++=[^\s;]*+(?:; ?[\w.-]++=[^\s;]*+)*+", re.I)
_RANDOM = re.compile(r"(?<![\w+=-])(?=[A-Za-z_+=-]*+\d)[\w+=-]{12,}+")
_BREAK = r"(?:\s|\\[rn])++"
# In each of these, the group `keep` stays and the rest of the match goes.
_LOOKS = (
    re.compile(
        rf"(?P<keep>-----BEGIN [A-Z ]{{0,20}}PRIVATE KEY(?: BLOCK)?-----{_BREAK}(?:[\w-]++: [^\n]{{1,80}}+\s++){{0,3}})"
        rf"[A-Za-z0-9+/=]{{16,}}+(?:{_BREAK}(?:[A-Za-z0-9+/=]{{40,}}+|[A-Za-z0-9+/=]++(?={_BREAK}(?:=|-----END))))*+"
    ),
    re.compile(
        r"(?P<keep>)(?<![\w-])(?:eyJ[\w-]{8,}+\.[\w-]{2,}+\.[\w-]*+|(?:AKIA|ASIA)[A-Z0-9]{16}\b|AIza[\w-]{30,}+"
        r"|SG\.[\w-]{16,}+\.[\w-]{16,}+|(?:npm|hf)_[A-Za-z0-9]{30,}+"
        r"|(?:sk-|[sr]k_(?:live|test)_|whsec_|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|xapp-|pypi-AgE|ya29\.|sck_)"
        r"[\w-]{12,}+)",
        re.ASCII,
    ),
    re.compile(r"(?P<keep>hooks\.slack\.com/services/\w++/\w++/)\w++"),
    re.compile(r"(?P<keep>://[\w.%+-]*+:)[\w.%+=!*~^-]++(?=@)"),
    re.compile(r"(?P<keep>\b[Bb]earer ++)(?=[A-Za-z]*+[\d_-]|[A-Za-z]{20})[\w.~+/=-]{8,}+"),
    re.compile(rf"(?P<keep>\s(?:-u|--user)[ =][\"']?[\w.@-]++:)(?!\d++\s|/){_WORD}"),
)
# Most keys and values are short words, which none of these patterns can match.
_MAY_HOLD_ONE = re.compile(r"[:=]|--|.{14}", re.DOTALL)
_NAMED = re.compile(r"""(?<![\w.-])(?:([\w.-]++)\\?["']?[ \t]*+[:=]|(--[\w-]++)[ \t])[ \t]*+\\?["']?""")
_VALUE = re.compile(rf"(?:{_SCHEME})?+(?!{_NO_SECRET}|-)({_WORD})", re.I)
_VALUE_END = re.compile(r"""[\s"'&;,]|\\"|\Z""")


def redact(value: Any) -> Any:
    """A copy of parsed JSON, with secrets replaced by a mark."""
    return _redact(value, _Kind.PLAIN)


def redact_text(text: str) -> str:
    if not _MAY_HOLD_ONE.search(text):
        return text
    for look in _LOOKS:
        text = look.sub(lambda found: found["keep"] + MARK, text)
    parts, done = [], 0
    for named in _NAMED.finditer(text):
        kind = _kind(named[1] or named[2])
        if named.end() > done and kind and (value := _VALUE.match(text, named.end())):
            if _is_plain(value[0], kind) and _VALUE_END.match(text, value.end()):
                continue
            parts += [text[done : value.start(1)], MARK]
            done = value.end(1)
    return "".join([*parts, text[done:]])


def _redact(value: Any, kind: _Kind) -> Any:
    if isinstance(value, str):
        return _string(value, kind)
    if isinstance(value, dict):
        return _object(value, kind)
    if isinstance(value, list):
        # In a command line, and in a header as a pair, the name is the item before.
        is_pair = len(value) == 2
        names = [item if isinstance(item, str) and (is_pair or item.startswith("--")) else "" for item in value]
        return [_redact(item, max(kind, _word_kind(name))) for name, item in zip(["", *names], value, strict=False)]
    return MARK if kind is _Kind.PHRASE and type(value) in (int, float) else value


def _object(value: dict[str, Any], inherited: _Kind) -> dict[str, Any]:
    label = next((item for key, item in value.items() if key.lower() in ("name", "key") and type(item) is str), "")
    copy: dict[str, Any] = {}
    for number, (key, item) in enumerate(value.items()):
        # Only a value that is itself under `password` may hide a sentence.
        kind = _kind(key) or (_word_kind(label) if key.lower() == "value" else _Kind.PLAIN)
        shown = redact_text(key)
        # Keys that redact alike must not replace one another's values.
        while shown != key and (shown in copy or shown in value):
            shown += f" ({number})"
        copy[shown] = _redact(item, max(kind, min(inherited, _Kind.TOKEN)))
    return copy


def _string(text: str, kind: _Kind) -> str:
    if not (kind and (bare := text.strip())) or _is_plain(bare, kind):
        return redact_text(text)
    if kind is _Kind.PHRASE and len(bare) <= MAX_PHRASE_CHARS and "\n" not in bare:
        words = len(bare.split())
        return MARK if words == 1 else f"[REDACTED: {words} words]"
    # Base64 can start as a path does.
    if _TOKEN.fullmatch(bare) or (bare[0] == "/" and re.fullmatch(r"(?=.*[A-Z])(?=.*\d)[A-Za-z0-9+/=]{32,}", bare)):
        return MARK
    text = redact_text(text)
    return text if re.match(_NO_SECRET, bare, re.I) else _RANDOM.sub(MARK, text)


def _is_plain(word: str, kind: _Kind) -> bool:
    """Whether the word says what a call does, as in `token: USDC` and `auth: none`. Any word can be a password."""
    if kind is _Kind.TOKEN_OR_SYMBOL and _SYMBOL.fullmatch(word):
        return True
    return kind is not _Kind.PHRASE and _SETTING.fullmatch(word) is not None


def _word_kind(name: str) -> _Kind:
    return _kind(name) if name and re.fullmatch(r"[\w.-]+", name) else _Kind.PLAIN


def _kind(name: str) -> _Kind:
    return _remembered_kind(name[-MAX_NAME_CHARS:]) if len(name) > 2 else _Kind.PLAIN


@lru_cache(maxsize=1024)
def _remembered_kind(name: str) -> _Kind:
    letters = re.sub(r"[^a-z]", "", unicodedata.normalize("NFKC", name).casefold())
    if _ABOUT_A_SECRET.search(letters):
        return _Kind.PLAIN
    if _PHRASE_NAME.search(letters):
        return _Kind.PHRASE
    if _CURRENCY_NAME.fullmatch(letters):
        return _Kind.TOKEN_OR_SYMBOL
    return _Kind.TOKEN if _TOKEN_NAME.search(letters) else _Kind.PLAIN
