"""Connects `judge` policies to the model that the sidecar's own file names."""

import asyncio
import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from sidecar.judge.endpoint import Model, Post
from sidecar.judge.gate import Gate
from sidecar.judge.question import Answer, NoAnswer, context_of, finding, state_of
from sidecar.policy.checks import Finding
from sidecar.policy.document import Judge
from sidecar.policy.facts import Facts
from sidecar.policy.reasons import Reason
from sidecar.proxy.errors import StartError, UpstreamFault
from sidecar.proxy.http.fetch import fetch
from sidecar.proxy.http.outbound import Egress
from sidecar.proxy.http.upstream import Pool
from sidecar.proxy.logs import log, logger
from sidecar.settings.model import JudgeSettings, Loaded, Outbound

_CALLERS_FAULT = (Reason.JUDGE_NO_ARGUMENTS, Reason.JUDGE_TOO_LARGE, Reason.JUDGE_BUSY)


def post_for(judge: JudgeSettings, outbound: Outbound, pool: Pool) -> Post:
    """Arguments go through no proxy but the judge's own."""
    egress = Egress(replace(outbound, proxy=judge.proxy or "", no_proxy=""))

    async def post(url: str, headers: Mapping[str, str], body: bytes, max_bytes: int) -> tuple[int, bytes]:
        try:
            return await fetch(egress, pool, url, headers, body, max_bytes)
        except UpstreamFault as fault:
            if fault.reason is Reason.UPSTREAM_UNREACHABLE:
                raise NoAnswer(Reason.JUDGE_UNAVAILABLE, "The judge's server cannot be reached.") from None
            raise NoAnswer(Reason.JUDGE_FAILED, "The judge's server broke off, or did not speak HTTP.") from None

    return post


def system_one(post: Post, url: str, model: str, key: str | None) -> Model:
    try:
        from sidecar.judge.systemone import SystemOne
    except ImportError as error:
        fix = "Install the `judge` extra: run `pip install '.[judge]'` in Sidecar's source folder."
        raise StartError(f"A judge needs typesafe-sdk, and `{error.name}` is missing. {fix}") from None
    return SystemOne(post, url, model, key)


class Judging:
    def __init__(self, loaded: Loaded, pool: Pool) -> None:
        self.settings = judge = loaded.settings.judge
        self._inputs = _inputs(loaded)
        key = loaded.secrets[judge.api_key] if judge.api_key else None
        model = system_one(post_for(judge, loaded.settings.outbound, pool), judge.url, judge.model, key)
        self.gate = Gate(model, judge.max_concurrent, judge.max_per_caller)
        self._last_fault: Reason | None = None

    def serves(self, loaded: Loaded) -> bool:
        return self._inputs == _inputs(loaded)

    async def findings(
        self,
        policies: Sequence[Judge],
        facts: Facts,
        agent: str | None,
        arguments: Mapping[str, Any] | None,
        history: Sequence[str],
        deadline: float,
    ) -> list[Finding]:
        """One for each policy. They are asked side by side."""
        settings = self.settings
        timeout_s = min(settings.timeout_s, deadline - time.monotonic())

        async def ask(policy: Judge) -> Answer | NoAnswer:
            context = context_of(policy.context, agent, facts.server, history)
            try:
                state = state_of(policy.authority, facts.tool, arguments, context, settings.max_arguments_bytes)
                # A dry run that fills its queue must not get a real question refused.
                answer = await self.gate.ask((facts.caller, policy.dry_run), state, timeout_s)
            except NoAnswer as failure:
                if failure.reason not in (*_CALLERS_FAULT, self._last_fault):
                    self._last_fault = failure.reason
                    log(logging.WARNING, "judge_failed", reason=failure.reason, detail=failure.cause)
                return failure
            except Exception:
                logger.exception("internal_error")
                return NoAnswer(Reason.JUDGE_FAILED, "The judge could not be asked.")
            self._last_fault = None
            return answer

        said = await asyncio.gather(*map(ask, policies))
        return [finding(p.name, s, settings.threshold, settings.model) for p, s in zip(policies, said, strict=True)]


def _inputs(loaded: Loaded) -> object:
    judge = loaded.settings.judge
    return judge, loaded.settings.outbound, judge.api_key and loaded.secrets[judge.api_key]
