"""The checks. Each is given the covering policies of its type, and can only narrow."""

import math
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, Literal

from msgspec import Struct

from sidecar.policy.arguments import ConditionError, check_argument_keys
from sidecar.policy.conditions import Condition, Inputs
from sidecar.policy.document import ModelAllowlist, RateLimit, Rule, ToolAllowlist, ToolPins, ToolScopes
from sidecar.policy.facts import Context, Facts
from sidecar.policy.patterns import SEPARATOR, ToolIndex, names_tool
from sidecar.policy.reasons import Reason


class Finding(Struct, frozen=True):
    result: Literal["PASS", "FAIL", "ESCALATE"]
    policies: list[str]
    reason: Reason = Reason.ALLOWED
    cause: str = ""
    details: dict[str, Any] = {}
    """For the receipt and the caller alike, so it never quotes an argument."""


def _passed(policies: list[Any]) -> Finding:
    return Finding("PASS", [policy.name for policy in policies])


def allowlists(policies: list[ToolAllowlist], allowed: Mapping[str, ToolIndex], facts: Facts) -> Finding:
    for policy in policies:
        if allowed[policy.name].names(facts.server, facts.tool):
            return _passed([policy])
    cause = f"No policy allows you the tool `{facts.tool}` on `{facts.server}`."
    return Finding("FAIL", [policy.name for policy in policies], Reason.TOOL_NOT_ALLOWED, cause)


def model_allowlists(policies: list[ModelAllowlist], facts: Facts) -> Finding:
    for policy in policies:
        if names_tool(policy.allowed_models, facts.server, facts.tool):
            return _passed([policy])
    cause = f"No policy allows you the model `{facts.tool}` of `{facts.server}`."
    return Finding("FAIL", [policy.name for policy in policies], Reason.MODEL_NOT_ALLOWED, cause)


def scopes(policies: list[ToolScopes], facts: Facts) -> Finding:
    # As in patterns, a name that holds the separator starts with a server's.
    names = [facts.server + SEPARATOR + facts.tool, *([] if SEPARATOR in facts.tool else [facts.tool])]
    needed: set[str] = set()
    for policy in policies:
        if not any(name in policy.tools for name in names):
            cause = f"No scope grants the tool `{facts.tool}` on `{facts.server}`."
            return Finding("FAIL", [policy.name], Reason.TOOL_NOT_ALLOWED, cause)
        needed.update(*(policy.tools.get(name, ()) for name in names))
    if not needed.issubset(facts.scopes):
        cause = f"The tool `{facts.tool}` needs the scopes `{' '.join(sorted(needed))}`."
        # Some clients ask for exactly what is named, and would lose what they have.
        wanted = {"scopes": sorted(needed | mapped_scopes(policies).intersection(facts.scopes))}
        return Finding("FAIL", _passed(policies).policies, Reason.INSUFFICIENT_SCOPE, cause, wanted)
    if asking := [policy.name for policy in policies if any(name in policy.escalate for name in names)]:
        return Finding("ESCALATE", asking, Reason.APPROVAL_REQUIRED, f"`{facts.tool}` never runs unasked.")
    return _passed(policies)


def mapped_scopes(policies: Iterable[ToolScopes]) -> set[str]:
    return {scope for policy in policies for listed in policy.tools.values() for scope in listed}


def pins(policies: list[ToolPins], facts: Facts) -> Finding:
    for policy in policies:
        pin = policy.pins.get(facts.server, {}).get(facts.tool)
        if pin is not None and facts.definitions is None:
            return Finding("FAIL", [policy.name], Reason.TOOLS_UNREAD)
        if pin is None or facts.definitions != frozenset({pin}):
            what = "is not pinned" if pin is None else "is not listed as it was pinned"
            cause = f"The tool `{facts.tool}` on `{facts.server}` {what}."
            return Finding("FAIL", [policy.name], Reason.TOOL_CHANGED, cause)
    return _passed(policies)


def rules(policies: list[Rule], conditions: Mapping[str, Condition], inputs: Inputs, like_keys: bool | None) -> Finding:
    """A rule that holds denies, even where another cannot be evaluated: replay can then still tell."""
    asking: list[Rule] = []
    broken = None
    for policy in policies:
        try:
            if inputs.args and policy is policies[0]:
                check_argument_keys(inputs.args, like_keys)
            holds = conditions[policy.name].holds(inputs)
        except ConditionError as error:
            cause = f"The rule `{policy.name}` could not be evaluated. {error}"
            broken = broken or Finding("FAIL", [policy.name], Reason.RULE_FAILED, cause, {"cause": str(error)})
            continue
        if holds and policy.effect == "deny":
            return Finding("FAIL", [policy.name], Reason.RULE_DENIED, _said(policy, "denies this call"))
        if holds:
            asking.append(policy)
    if broken is None and asking:
        return Finding("ESCALATE", _passed(asking).policies, Reason.APPROVAL_REQUIRED, _said(asking[0], "applies"))
    return broken or _passed(policies)


def rate_limits(policies: list[RateLimit], context: Context) -> Finding:
    if context.wait_s is None:
        return Finding("FAIL", [policies[0].name], Reason.RATE_LIMITED, "Earlier calls are not known.")
    policy = max(policies, key=context.wait_s)
    if (wait_s := math.ceil(context.wait_s(policy))) <= 0:
        return _passed(policies)
    cause = f"The limit `{policy.name}` of {policy.calls} calls in {policy.per_s:g} s is reached. Wait {wait_s} s."
    return Finding("FAIL", [policy.name], Reason.RATE_LIMITED, cause, {"retry_after_s": wait_s})


def counted_as(limit: RateLimit, facts: Facts, agent: str | None) -> Hashable:
    caller = facts.caller.holder
    values = {"caller": caller, "agent": agent or caller, "tool": (facts.server, facts.tool)}
    return values[limit.per] if isinstance(limit.per, str) else tuple(values[per] for per in limit.per)


def _said(rule: Rule, what: str) -> str:
    return f"The rule `{rule.name}` {what}. {rule.message}".rstrip()
