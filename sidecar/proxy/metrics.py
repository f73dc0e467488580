"""What Prometheus scrapes. Every label value comes from the settings, an enum or a bounded set.

Only the event loop counts, so plain numbers do, and cost a call less than the library's locked ones.
"""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import INF, floatToGoString

from sidecar.policy.reasons import Reason

MAX_TOOL_LABELS = 500
OTHER_TOOL = "(other)"

_TOOL_NAME = re.compile(r"[A-Za-z0-9_./-]{1,128}")
_UPSTREAM_BUCKETS = (0.001, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300)
_ADDED_BUCKETS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 1, 10)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> defaultdict[Any, int]:
            counts: defaultdict[Any, int] = defaultdict(int)
            self.watch(name, meaning, lambda: counts, *labels)
            return counts

        def histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> _Histogram:
            registry.register(made := _Histogram(f"sidecar_{name}", meaning, buckets))
            return made

        self._calls = counter(
            "calls_total", "Decisions on tool and model calls.", "server", "tool", "decision", "reason"
        )
        self.outcomes = counter("outcomes_total", "Outcomes of allowed calls.", "server", "result", "outcome")
        self._refusals = counter("refusals_total", "Requests that the sidecar answered with an error.", "reason")
        self._tokens = counter("model_tokens_total", "Tokens that providers reported.", "provider", "agent", "type")
        self._cost = counter("model_cost_micros_total", "Their cost, where it is known.", "provider", "agent")
        self.reloads = counter("reloads_total", "Changes of the settings file.", "result")
        self.upstream_time = histogram("upstream_seconds", "From forwarding a call to its outcome.", _UPSTREAM_BUCKETS)
        self.added_time = histogram("added_seconds", "From reading a call to forwarding it.", _ADDED_BUCKETS)
        # Allowed and denied names have a budget each, so that made-up names that are denied push out no real one.
        self._tools: defaultdict[str, set[tuple[str, str]]] = defaultdict(set)

    def call(self, server: str, tool: str, decision: str, reason: Reason) -> None:
        seen = self._tools[decision]
        if (server, tool) not in seen:
            if len(seen) < MAX_TOOL_LABELS and _TOOL_NAME.fullmatch(tool):
                seen.add((server, tool))
            else:
                tool = OTHER_TOOL
        self._calls[server, tool, decision, reason] += 1

    def used(self, provider: str | None, agent: str | None, tokens: Mapping[str, int | None], cost: int | None) -> None:
        for kind, count in tokens.items():
            if count is not None:
                self._tokens[provider, agent or "", kind] += count
        if cost is not None:
            self._cost[provider, agent or ""] += cost

    def refused(self, reason: Reason) -> None:
        self._refusals[reason] += 1

    def watch(self, name: str, meaning: str, read: Callable[[], float | Mapping[Any, float]], *labels: str) -> None:
        """Export what is read at each scrape: a number, or numbers by their label or tuple of labels."""
        self.registry.register(_Watched(f"sidecar_{name}", meaning, read, labels))


class _Watched(Collector):
    def __init__(
        self, name: str, meaning: str, read: Callable[[], float | Mapping[Any, float]], labels: tuple[str, ...]
    ) -> None:
        self._name, self._meaning, self._read, self._labels = name, meaning, read, labels

    def collect(self) -> Iterator[Metric]:
        kind = CounterMetricFamily if self._name.endswith("_total") else GaugeMetricFamily
        family = kind(self._name, self._meaning, labels=self._labels)
        values = self._read()
        for key, value in values.items() if isinstance(values, Mapping) else [((), values)]:
            family.add_metric(key if isinstance(key, tuple) else [key], value)
        yield family


class _Histogram(Collector):
    """Seconds, by server."""

    def __init__(self, name: str, meaning: str, buckets: tuple[float, ...]) -> None:
        self._name, self._meaning, self._buckets = name, meaning, (*buckets, INF)
        self._counts: defaultdict[str | None, list[int]] = defaultdict(lambda: [0] * len(self._buckets))
        self._sums: defaultdict[str | None, float] = defaultdict(float)

    def observe(self, server: str | None, seconds: float) -> None:
        self._counts[server][bisect_left(self._buckets, seconds)] += 1
        self._sums[server] += seconds

    def collect(self) -> Iterator[Metric]:
        family = HistogramMetricFamily(self._name, self._meaning, labels=["server"])
        for server, counts in self._counts.items():
            buckets = zip(map(floatToGoString, self._buckets), accumulate(counts), strict=True)
            family.add_metric([server or ""], list(buckets), self._sums[server])
        yield family
