"""A mapping for the states of machines: it never changes, it hashes, and a changed copy is cheap at any size."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

K = TypeVar("K")
V = TypeVar("V")

_SMALL = 256  # keys that are copied whole
_BUCKETS = 256


class FrozenMap(Mapping[K, V]):
    """Its order means nothing. Start from `EMPTY`."""

    def set(self, key: K, value: V) -> "FrozenMap[K, V]":
        raise NotImplementedError

    def without(self, key: K) -> "FrozenMap[K, V]":
        raise NotImplementedError

    def __hash__(self) -> int:
        return hash(frozenset(self.items()))


class _Small(dict[K, V], FrozenMap[K, V]):
    """A dict that nobody changes, which is the fastest to read."""

    __hash__ = FrozenMap.__hash__  # type: ignore[assignment]

    def set(self, key: K, value: V) -> FrozenMap[K, V]:
        changed = _Small(self)
        changed[key] = value
        if len(changed) <= _SMALL:
            return changed
        buckets: list[dict[K, V]] = [{} for _ in range(_BUCKETS)]
        for each in changed:
            buckets[hash(each) % _BUCKETS][each] = changed[each]
        return _Large(buckets, len(changed))

    def without(self, key: K) -> FrozenMap[K, V]:
        changed = _Small(self)
        changed.pop(key, None)
        return changed


class _Large(FrozenMap[K, V]):
    """Keys spread over dicts, of which a changed copy shares all but one."""

    def __init__(self, buckets: list[dict[K, V]], length: int) -> None:
        self._buckets = buckets
        self._length = length

    def set(self, key: K, value: V) -> FrozenMap[K, V]:
        number = hash(key) % _BUCKETS
        return self._with(number, {**self._buckets[number], key: value})

    def without(self, key: K) -> FrozenMap[K, V]:
        number = hash(key) % _BUCKETS
        bucket = self._buckets[number].copy()
        bucket.pop(key, None)
        changed = self._with(number, bucket)
        return changed if len(changed) > _SMALL // 2 else _Small(changed.items())

    def _with(self, number: int, bucket: dict[K, V]) -> FrozenMap[K, V]:
        buckets = self._buckets.copy()
        buckets[number] = bucket
        return _Large(buckets, self._length + len(bucket) - len(self._buckets[number]))

    def __getitem__(self, key: K) -> V:
        return self._buckets[hash(key) % _BUCKETS][key]

    def __contains__(self, key: object) -> bool:
        return key in self._buckets[hash(key) % _BUCKETS]

    def __iter__(self) -> Iterator[K]:
        return (key for bucket in self._buckets for key in bucket)

    def __len__(self) -> int:
        return self._length


EMPTY: FrozenMap[Any, Any] = _Small()
