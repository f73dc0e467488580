"""A bounded map whose entries expire when idle, and which one owner cannot flush."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Generic, TypeVar

from msgspec import Struct

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Entry(Struct, Generic[V], gc=False):
    """Hidden from the garbage collector, which would hold every call up for 0.1 s to walk a full table."""

    owner: Hashable
    value: V
    used: float


class FairLru(Generic[K, V]):
    """When full, it drops the least recently used entry of the owner who holds the most."""

    def __init__(self, capacity: int, idle_s: float, dropped: Callable[[V], None] | None = None) -> None:
        self.idle_s = idle_s
        self._capacity = capacity
        self._dropped = dropped
        self._entries: OrderedDict[K, Entry[V]] = OrderedDict()
        self._owned: dict[Hashable, OrderedDict[K, None]] = {}
        self._owners_by_count: defaultdict[int, dict[Hashable, None]] = defaultdict(dict)

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[V]:
        return iter([entry.value for entry in self._entries.values()])

    def get(self, key: K, now: float) -> Entry[V] | None:
        entry = self._entries.get(key)
        if entry is None:
            return None
        if now - entry.used >= self.idle_s:
            self._drop(key)
            return None
        entry.used = now
        self._entries.move_to_end(key)
        self._owned[entry.owner].move_to_end(key)
        return entry

    def put(self, key: K, owner: Hashable, value: V, now: float) -> None:
        if key in self._entries:
            self._drop(key)
        self._entries[key] = Entry(owner, value, now)
        owned = self._owned.setdefault(owner, OrderedDict())
        owned[key] = None
        self._recount(owner, len(owned) - 1, len(owned))
        if len(self._entries) > self._capacity:
            self.expire(now)
        if len(self._entries) > self._capacity:
            # There are at most sqrt(2 * capacity) different counts.
            largest = next(iter(self._owners_by_count[max(self._owners_by_count)]))
            self._drop(next(iter(self._owned[largest])))

    def pop(self, key: K) -> V | None:
        entry = self._entries.pop(key, None)
        if entry is None:
            return None
        owned = self._owned[entry.owner]
        del owned[key]
        self._recount(entry.owner, len(owned) + 1, len(owned))
        if not owned:
            del self._owned[entry.owner]
        return entry.value

    def expire(self, now: float) -> None:
        while self._entries:
            key, entry = next(iter(self._entries.items()))
            if now - entry.used < self.idle_s:
                return
            self._drop(key)

    def _drop(self, key: K) -> None:
        value = self._entries[key].value
        self.pop(key)
        if self._dropped is not None:
            self._dropped(value)

    def _recount(self, owner: Hashable, before: int, after: int) -> None:
        if before:
            del self._owners_by_count[before][owner]
            if not self._owners_by_count[before]:
                del self._owners_by_count[before]
        if after:
            self._owners_by_count[after][owner] = None
