"""Templates and static files.

Every value that a template prints is escaped, and passes through `visible`. Only Markup is exempt, so a template that
joins text to Markup itself must use `marked`.
"""

import hashlib
import re
from datetime import UTC, datetime
from importlib.resources import files
from typing import Any
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from msgspec import Struct

from sidecar.console import drafts, text
from sidecar.protocol.text import counted

ROOT = "/console"


class Asset(Struct, frozen=True):
    body: bytes
    media_type: str
    version: str


def _asset(name: str, media_type: str) -> Asset:
    body = (files(__package__) / "static" / name).read_bytes()
    return Asset(body, media_type, hashlib.sha256(body).hexdigest()[:12])


_MEDIA_TYPES = {"console.css": "text/css", "console.js": "text/javascript", "logo.svg": "image/svg+xml"}
ASSETS = {name: _asset(name, media_type) for name, media_type in _MEDIA_TYPES.items()}


def link(path: str, /, **query: object) -> str:
    given = {name: value for name, value in query.items() if value is not None}
    return f"{path}?{urlencode(given, errors='replace')}" if given else path


def _printed(value: object) -> object:
    return value if isinstance(value, Markup) else text.NONE if value is None else text.visible(str(value))


_TEMPLATES = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    finalize=_printed,
    undefined=StrictUndefined,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals |= {
    "root": ROOT,
    "link": link,
    "changed_lines": drafts.changed_lines,
    "asset": lambda name: link(f"{ROOT}/static/{name}", v=ASSETS[name].version),
}
_TEMPLATES.filters |= {
    "ago": lambda when: text.ago(when, datetime.now(UTC)),
    **{each.__name__: each for each in (text.marked, text.block, text.prose, text.as_json, counted)},
    **{each.__name__: each for each in (text.number, text.share, text.duration, text.money, text.moment)},
}
_TEMPLATES.tests["receipt_id"] = re.compile(r"\w[\w.@-]*:[0-9]+", re.ASCII).fullmatch


def render(template: str, values: dict[str, Any]) -> str:
    return _TEMPLATES.get_template(template).render(values)
