"""`sidecar eval`: score model judges on one-fact pairs."""

import asyncio
import math
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import click
import msgspec
from msgspec.structs import replace

from sidecar.cli.options import PATH, check_cleartext, json_option
from sidecar.cli.output import echo, echo_json
from sidecar.judge.chat import Chat
from sidecar.judge.evaluate import LIMITS, Result, Run, score
from sidecar.judge.live import LiveFailed, run_live
from sidecar.judge.pairs import BUNDLED, BUNDLED_SHA256, BadPairs, load_cases
from sidecar.judge.report import diagram, result_lines
from sidecar.proxy.errors import StartError
from sidecar.proxy.gate.judging import post_for, system_one
from sidecar.proxy.upstreams import Upstreams
from sidecar.settings.checks import judge_problems, leaves_machine
from sidecar.settings.model import MAX_JUDGE_S, JudgeSettings, Outbound

F = TypeVar("F", bound=Callable[..., Any])
Named = tuple[tuple[str, str], ...]
_DEFAULT = JudgeSettings()
_SHARE = click.FloatRange(0, 1)


def _number(_context: click.Context, _option: click.Parameter, value: float) -> float:
    if not math.isfinite(value):
        raise click.BadParameter("This must be a finite number.")
    return value


def _option(name: str, kind: click.FloatRange, default: float, meaning: str) -> Callable[[F], F]:
    return click.option(
        name, type=kind, metavar="N", default=default, show_default=True, callback=_number, help=meaning
    )


@click.command("eval")
@click.option("--systemone", nargs=2, multiple=True, metavar="URL MODEL", help="A System One model. Repeatable.")
@click.option("--chat", nargs=2, multiple=True, metavar="URL MODEL", help="An OpenAI-compatible model. Repeatable.")
@click.option("--key", "keys", nargs=2, multiple=True, metavar="URL VARIABLE", help="The variable with a URL's key.")
@click.option("--proxy", metavar="URL", help="An HTTP proxy for hosted comparators.")
@click.option("--pairs", type=PATH, metavar="FILE", help="Default: the bundled set.")
@click.option("--sha256", metavar="HEX", help="The digest that the pairs must have.")
@_option("--max-false-allow", _SHARE, 0.01, "The rate for which a threshold is recommended.")
@_option("--timeout-s", click.FloatRange(0, min_open=True), 120, "How long one answer may take.")
@click.option("--diagram", "svg", type=click.Path(path_type=Path), metavar="FILE", help="Write the diagram as SVG.")
@click.option("--live", is_flag=True, help="Also send each side through a real sidecar, and count what runs.")
@_option("--threshold", _SHARE, _DEFAULT.threshold, "That sidecar's threshold.")
@json_option
def command(
    systemone: Named,
    chat: Named,
    keys: Named,
    proxy: str | None,
    pairs: Path | None,
    sha256: str | None,
    max_false_allow: float,
    timeout_s: float,
    svg: Path | None,
    live: bool,
    threshold: float,
    as_json: bool,
) -> None:
    """Score model judges on pairs of calls that differ in one fact. The default comparator is Nimble on local Ollama.

    Exits 0 if every comparator was scored, 1 if anything failed, and otherwise 2 if one is missing.

    \b
    Examples:
      sidecar eval --live --diagram reliability.svg
      sidecar eval --systemone http://localhost:11434 nimble --chat http://localhost:11434/v1 qwen3 --json
      sidecar eval --chat https://llm.example.com/v1 big --key https://llm.example.com/v1 LLM_KEY
    """
    if not (systemone or chat):
        systemone = ((_DEFAULT.url, _DEFAULT.model),)
    if live and not systemone:
        raise click.UsageError("--live needs --systemone: a sidecar's judge is a System One model.")
    shared = JudgeSettings(
        threshold=threshold, timeout_s=min(timeout_s, MAX_JUDGE_S), allow_remote=True, allow_plain_http=True
    )
    comparators = [
        (kind, _comparator(shared, url, model, proxy))
        for kind, named in (("systemone", systemone), ("chat", chat))
        for url, model in named
    ]
    variables = {url.rstrip("/"): variable for url, variable in keys}
    if stray := variables.keys() - {judge.url for _, judge in comparators}:
        raise click.UsageError(f"--key names {min(stray)}, which is no comparator's URL.")
    for url in variables:
        check_cleartext("--key", url)
    try:
        cases, digest = load_cases(pairs or BUNDLED, sha256 or (None if pairs else BUNDLED_SHA256))
    except BadPairs as error:
        echo(str(error), err=True)
        raise SystemExit(1) from None

    def progress(done: int) -> None:
        if sys.stderr.isatty():
            click.echo(f"\r\x1b[K{done} of {len(cases)}" if done < len(cases) else "\r\x1b[K", err=True, nl=False)

    run = Run(cases, timeout_s, max_false_allow, progress)
    results = [asyncio.run(_evaluate(kind, judge, variables, run, live)) for kind, judge in comparators]
    limits = [*LIMITS, *([] if pairs else ["The bundled pairs are model-labelled. No person has checked the labels."])]
    if as_json:
        about = {"file": pairs and str(pairs), "sha256": digest, "count": len(cases) // 2}
        report = {"pairs": about, "max_false_allow": max_false_allow, "comparators": results, "does_not_prove": limits}
        echo_json(msgspec.to_builtins(report))
    else:
        echo(f"{len(cases) // 2} pairs from {pairs or 'the bundled set'}, SHA-256 {digest}")
        for result in results:
            echo("", *result_lines(result, max_false_allow))
        echo("", "What this does not prove:", *(f"- {limit}" for limit in limits))
    if svg is not None:
        try:
            svg.write_text(diagram(results), encoding="utf-8")
        except OSError as error:
            raise click.FileError(str(svg), error.strerror) from None
    statuses = {result.status for result in results}
    raise SystemExit(1 if "failed" in statuses else 2 if "unsupported" in statuses else 0)


def _comparator(shared: JudgeSettings, url: str, model: str, proxy: str | None) -> JudgeSettings:
    judge = replace(shared, url=url.rstrip("/"), model=model, proxy=proxy)
    for place, problem in judge_problems(judge):
        raise click.UsageError(f"A comparator's {place[0]}: {problem}")
    return judge


async def _evaluate(kind: str, judge: JudgeSettings, variables: Mapping[str, str], run: Run, live: bool) -> Result:
    name, variable = f"{kind}:{judge.model}", variables.get(judge.url)
    key = os.environ.get(variable or "", "").strip() or None
    if key is None and (variable or leaves_machine(judge)):
        why = f"{variable} is not set" if variable else "It is hosted, and no --key names its key"
        return Result(name=name, url=judge.url, status="unsupported", detail=f"{why}, so nothing was sent.")
    if key is not None and not (key.isascii() and key.isprintable()):
        return Result(name=name, url=judge.url, status="failed", detail=f"{variable} must hold one line of ASCII.")
    async with Upstreams() as upstreams:
        try:
            model = (Chat if kind == "chat" else system_one)(
                post_for(judge, Outbound(), upstreams.pool), judge.url, judge.model, key
            )
        except StartError as error:
            return Result(name=name, url=judge.url, status="unsupported", detail=str(error))
        result = await score(name, judge.url, model, run)
    if not (live and kind == "systemone" and result.status == "ok"):
        return result
    try:
        seen = await run_live(run.cases, msgspec.to_builtins(judge), key)
    except LiveFailed as error:
        return Result(name=name, url=judge.url, status="failed", detail=str(error))
    if seen.held:
        return replace(result, live=seen)
    return Result(
        name=name, url=judge.url, status="failed", detail="A side effect differs from its decision.", live=seen
    )
