"""The decision function: supplied facts in, a decision out.

The checks run in the order of `_plan` and then `decide`. Deny beats escalate beats allow.
"""

import hashlib
from collections.abc import Callable, Iterable, Set
from functools import lru_cache
from typing import Any, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from sidecar.policy import checks
from sidecar.policy.checks import Finding
from sidecar.policy.conditions import Condition, Inputs
from sidecar.policy.document import (
    AnyPolicy,
    Document,
    Judge,
    ModelAllowlist,
    RateLimit,
    Restriction,
    Rule,
    ToolAllowlist,
    ToolPins,
    ToolScopes,
)
from sidecar.policy.facts import Caller, Check, Context, Decision, Facts, denial
from sidecar.policy.patterns import ToolIndex, is_glob, may_name_tool, names_tool, passes
from sidecar.policy.reasons import Reason

P = TypeVar("P", bound=AnyPolicy)

_NO_CONTEXT = Context()
_IDENTIFIED: Check = {"name": "AGENT_IDENTITY", "result": "PASS"}


class Plan(Struct, frozen=True):
    """The decision that follows from the facts alone, and the covering policies that could still narrow it."""

    so_far: Decision
    restrictions: tuple[AnyPolicy, ...] = ()

    def of(self, kind: type[P]) -> list[P]:
        return _of(kind, self.restrictions)


class _Grant(Struct):
    """The tools of one allowlist, and the plan that they share for one caller."""

    tools: ToolIndex
    plan: Plan | None = None


class Policy:
    """A valid document, ready to decide."""

    def __init__(self, document: Document) -> None:
        # Settings extend the document. Only its own fields are policy, and what a file held stands in for its path.
        fields = {field: getattr(document, field) for field in Document.__struct_fields__}
        fields["policies"] = tuple(replace(p, file=None) if isinstance(p, ToolPins) else p for p in document.policies)
        fields["oidc"] = document.oidc and replace(document.oidc, jwks_file=None)
        self.document = Document(**fields)
        self.canonical = msgspec.json.encode(self.document, order="sorted")
        self.digest = hashlib.sha256(self.canonical).hexdigest()
        self.conditions = {rule.name: Condition(rule.when) for rule in _of(Rule, document.policies)}
        # Agents, patterns and the policies that name callers outright are indexed, so that size costs a call nothing.
        self._allowed = {p.name: ToolIndex(p.allowed_tools) for p in _of(ToolAllowlist, document.policies)}
        self._by_token: dict[tuple[str | None, str | None], list[str]] = {}
        for name, agent in document.agents.items():
            if agent.key is None:
                self._by_token.setdefault((agent.client_id, agent.subject), []).append(name)
        self._by_agent: dict[str | None, list[AnyPolicy]] = {}
        self._by_key: dict[str | None, list[AnyPolicy]] = {}
        self._general: list[AnyPolicy] = []
        for policy in document.policies:
            for index, names in ((self._by_agent, policy.agents), (self._by_key, policy.keys)):
                if names is not None and not any(map(is_glob, names)):
                    for name in set(names):
                        index.setdefault(name, []).append(policy)
                    break
            else:
                self._general.append(policy)
        self._plan_of_tool = lru_cache(maxsize=16384)(self._plan)
        self._grants = lru_cache(maxsize=16384)(self._find_grants)

    def plan(self, facts: Facts) -> Plan:
        for grant in () if facts.drifted or facts.is_model else self._grants(facts.caller, facts.agent, facts.server):
            if grant.tools.names(facts.server, facts.tool):
                grant.plan = grant.plan or self._plan(facts)
                return grant.plan
        return self._plan_of_tool(facts)

    def decide(self, facts: Facts, context: Context = _NO_CONTEXT) -> Decision:
        plan = self.plan(facts)
        if not plan.restrictions:
            return plan.so_far
        inputs = Inputs(facts.tool, facts.server, plan.so_far.agent, context.arguments, context.claims, context.history)
        decision = _run(
            plan.so_far,
            "RULE",
            plan.of(Rule),
            lambda rules: checks.rules(rules, self.conditions, inputs, context.like_keys),
        )
        return _run(decision, "RATE_LIMIT", plan.of(RateLimit), lambda limits: checks.rate_limits(limits, context))

    def needs(self, plan: Plan, arguments: Set[str]) -> bool:
        """Whether a rule, a judge or an approver could read the value of one of these arguments."""
        if plan.so_far.decision == "escalate" or plan.of(Judge):
            return True
        return any(rule.effect == "escalate" or self.conditions[rule.name].sees(arguments) for rule in plan.of(Rule))

    def offers(self, facts: Facts) -> bool:
        """Whether some call of the tool could run."""
        return self.plan(facts).so_far.decision != "deny"

    def keeps_pins(self, facts: Facts) -> bool:
        """Whether the tool is as every covering policy pinned it, whoever may call it."""
        policies = _of(ToolPins, self._covering(facts, facts.agent or self._only_agent(facts.caller)))
        return checks.pins([policy for policy in policies if not policy.dry_run], facts).result == "PASS"

    def _plan(self, facts: Facts) -> Plan:
        if self.document.mode == "off":
            return Plan(denial(Reason.MODE_OFF))
        enforced = self.document.mode == "enforced"
        agent = facts.agent or self._only_agent(facts.caller)
        if enforced if agent is None else not self._is_bound(agent, facts.caller):
            reason = Reason.AGENT_REQUIRED if agent is None else Reason.AGENT_INVALID
            return Plan(denial(reason, checks=({"name": "AGENT_IDENTITY", "result": "FAIL"},)))
        decision = Decision("allow", Reason.ALLOWED, Reason.ALLOWED.advice, (_IDENTIFIED,), agent)

        covering = self._covering(facts, agent)
        if facts.is_model:
            return _model_plan(decision, covering, facts, enforced)
        lists, maps = _of(ToolAllowlist, covering), _of(ToolScopes, covering)
        if enforced and all(policy.dry_run for policy in (*lists, *maps)):
            decision = narrow(decision, "TOOL_ALLOWLIST", checks.allowlists([], {}, facts))
        decision = _run(decision, "TOOL_ALLOWLIST", lists, lambda group: checks.allowlists(group, self._allowed, facts))
        if facts.drifted:
            # A server that disagrees with its map is not trusted with anybody's calls.
            maps_of_server = (p for p in _of(ToolScopes, self.document.policies) if passes(facts.server, p.servers))
            decision = _run(decision, "TOOL_SCOPES", [p for p in maps_of_server if p.name in facts.drifted], _drift)
        decision = _run(decision, "TOOL_SCOPES", maps, lambda policies: checks.scopes(policies, facts))
        decision = _run(decision, "TOOL_PIN", _of(ToolPins, covering), lambda policies: checks.pins(policies, facts))
        restrictions = (policy for policy in covering if isinstance(policy, Restriction))
        return Plan(decision, () if decision.decision == "deny" else tuple(restrictions))

    def _find_grants(self, caller: Caller, agent: str | None, server: str) -> list[_Grant]:
        """The caller's allowlists, if nothing else in a plan depends on the tool."""
        policies = self._policies_of(caller, agent or self._only_agent(caller), server)
        lists = _of(ToolAllowlist, policies)
        simple = all(
            isinstance(p, ModelAllowlist) or (isinstance(p, ToolAllowlist | Restriction) and not (p.tools or p.dry_run))
            for p in policies
        )
        return [_Grant(self._allowed[policy.name]) for policy in lists] if simple else []

    def _token_agents(self, caller: Caller) -> list[str]:
        bindings = {(caller.client, None), (None, caller.subject), (caller.client, caller.subject)}
        return [name for binding in bindings for name in self._by_token.get(binding, ())]

    def _only_agent(self, caller: Caller) -> str | None:
        agents = self._token_agents(caller)
        return agents[0] if len(agents) == 1 else None

    def _is_bound(self, name: str, caller: Caller) -> bool:
        if caller.key is None:
            return name in self._token_agents(caller)
        return name in self.document.agents and self.document.agents[name].key == caller.key

    def _covering(self, facts: Facts, agent: str | None) -> list[AnyPolicy]:
        return [policy for policy in self._policies_of(facts.caller, agent, facts.server) if _covers(policy, facts)]

    def _policies_of(self, caller: Caller, agent: str | None, server: str) -> list[AnyPolicy]:
        found = (*self._by_agent.get(agent, ()), *self._by_key.get(caller.key, ()), *self._general)
        return [
            p for p in found if passes(agent, p.agents) and passes(caller.key, p.keys) and passes(server, p.servers)
        ]


def _model_plan(decision: Decision, covering: list[AnyPolicy], facts: Facts, enforced: bool) -> Plan:
    lists = _of(ModelAllowlist, covering)
    if enforced and all(policy.dry_run for policy in lists):
        decision = narrow(decision, "MODEL_ALLOWLIST", checks.model_allowlists([], facts))
    decision = _run(decision, "MODEL_ALLOWLIST", lists, lambda policies: checks.model_allowlists(policies, facts))
    return Plan(decision, () if decision.decision == "deny" else tuple(_of(RateLimit, covering)))


def narrow(decision: Decision, name: str, finding: Finding, dry_run: bool = False) -> Decision:
    """The decision after one more check, which cannot widen it."""
    check: Check = {"name": name, "result": finding.result, "policies": finding.policies, **finding.details}
    if dry_run:
        check |= {"result": "PASS" if finding.result == "PASS" else "WOULD_FAIL", "dry_run": True}
    done = (*decision.checks, check)
    settled = decision.decision == ("escalate" if finding.result == "ESCALATE" else "deny")
    if dry_run or finding.result == "PASS" or settled or decision.decision == "deny":
        return replace(decision, checks=done)
    verdict: Any = "escalate" if finding.result == "ESCALATE" else "deny"
    return Decision(
        verdict, finding.reason, finding.reason.explain(finding.cause), done, decision.agent, finding.details
    )


def _run(decision: Decision, name: str, policies: list[P], check: Callable[[list[P]], Finding]) -> Decision:
    """Dry-run policies are judged as a group of their own. Nothing is checked after a denial."""
    if policies and decision.decision != "deny":
        for dry_run in (False, True):
            if group := [policy for policy in policies if policy.dry_run == dry_run]:
                decision = narrow(decision, name, check(group), dry_run)
    return decision


def _drift(policies: list[ToolScopes]) -> Finding:
    return Finding("FAIL", [policy.name for policy in policies], Reason.SCOPE_DRIFT)


def _of(kind: type[P], policies: Iterable[AnyPolicy]) -> list[P]:
    return [policy for policy in policies if isinstance(policy, kind)]


def _covers(policy: AnyPolicy, facts: Facts) -> bool:
    if isinstance(policy, ModelAllowlist):
        return passes(facts.server, policy.providers)
    if isinstance(policy, ToolScopes) or policy.tools is None:
        return True
    names = names_tool if isinstance(policy, ToolAllowlist) else may_name_tool
    return names(policy.tools, facts.server, facts.tool)
