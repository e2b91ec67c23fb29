"""An in-memory inverted index, ranked by BM25."""

import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from hailwire.search.analysis import STOP_WORDS

K1 = 0.9
B = 0.4
STOP_WORD_WEIGHT = 0.3

# A posting is one integer: the entry's slot, above the number of times that it has the term.
COUNT_BITS = 32
COUNT_MASK = (1 << COUNT_BITS) - 1
# As a length, this makes BM25 give zero, so a search needs no filter for removed entries.
REMOVED = math.inf

# What CPython spends, measured with tracemalloc.
EMPTY_BYTES = 1000
ENTRY_BYTES = 160
TERM_BYTES = 220
POSTING_BYTES = 9


class Index:
    """Entries by key. For one thread at a time."""

    def __init__(self) -> None:
        self._slots: dict[str, int] = {}
        self._keys: list[str] = []
        self._lengths = array("d")
        self._postings: defaultdict[str, array[int]] = defaultdict(lambda: array("q"))
        self._posting_count = 0
        self._live_length = 0
        self._removed_length = 0

    def __len__(self) -> int:
        return len(self._slots)

    @property
    def size_bytes(self) -> int:
        """An estimate of the memory held."""
        return (
            EMPTY_BYTES
            + ENTRY_BYTES * len(self._keys)
            + TERM_BYTES * len(self._postings)
            + POSTING_BYTES * self._posting_count
        )

    def put(self, key: str, terms: Sequence[str]) -> None:
        """Adds an entry, or replaces the one with this key."""
        self.remove(key)
        slot = self._slots[key] = len(self._keys)
        self._keys.append(key)
        self._lengths.append(len(terms))
        self._live_length += len(terms)
        counts, postings, shifted = Counter(terms), self._postings, slot << COUNT_BITS
        self._posting_count += len(counts)
        for term, count in counts.items():
            postings[term].append(shifted + count)

    def remove(self, key: str) -> None:
        """Does nothing if there is no such entry."""
        slot = self._slots.pop(key, None)
        if slot is None:
            return
        length, self._lengths[slot] = int(self._lengths[slot]), REMOVED
        self._live_length -= length
        self._removed_length += length
        removed_count = len(self._keys) - len(self)
        if removed_count + self._removed_length > len(self) + self._live_length:
            self._compact()

    def search(self, terms: Sequence[str], limit: int) -> list[tuple[str, float]]:
        """The best keys and their scores; among equals, the last one put comes first.

        A repeated term counts once, and stop words alone match only if the query has nothing else.
        """
        if not self._live_length or limit < 1:
            return []
        telling = [term for term in terms if term not in STOP_WORDS]
        scores = self._score(telling or terms)
        if 0 < len(telling) < len(terms):  # They tell "the with statement" from "the if statement".
            common = self._score([term for term in terms if term in STOP_WORDS])
            scores += STOP_WORD_WEIGHT * common * (scores > 0)
        slots = np.flatnonzero(scores > 0)
        if len(slots) > limit:
            found = scores[slots]
            slots = slots[found >= np.partition(found, -limit)[-limit]]
        best = slots[np.argsort(scores[slots], kind="stable")[::-1][:limit]]
        return [(self._keys[slot], float(scores[slot])) for slot in best]

    def _score(self, terms: Sequence[str]) -> np.ndarray:
        lengths = np.frombuffer(self._lengths)
        scores = np.zeros(len(lengths))
        cost_of_length = K1 * B * len(self) / self._live_length
        for packed in filter(None, map(self._postings.get, dict.fromkeys(terms))):
            postings = np.frombuffer(packed, np.int64)
            slots, counts = postings >> COUNT_BITS, (postings & COUNT_MASK).astype(float)
            weights = counts / (counts + K1 * (1 - B) + cost_of_length * lengths[slots])
            holders = np.count_nonzero(weights > 0)
            rarity = math.log(1 + (len(self) - holders + 0.5) / (holders + 0.5))
            np.add.at(scores, slots, weights * (rarity * (K1 + 1)))
        return scores

    def _compact(self) -> None:
        """Drops removed entries. They are half of the index by now, which pays for the work."""
        lengths = np.array(self._lengths)
        live = lengths != REMOVED
        shifts = np.cumsum(~live, dtype=np.int64) << COUNT_BITS
        before, self._postings = self._postings, defaultdict(self._postings.default_factory)
        for term, packed in before.items():
            postings = np.frombuffer(packed, np.int64)
            slots = postings >> COUNT_BITS
            if len(kept := (postings - shifts[slots])[live[slots]]):
                self._postings[term] = array("q", kept.tobytes())
        self._keys = list(self._slots)
        self._slots = {key: slot for slot, key in enumerate(self._keys)}
        self._lengths = array("d", lengths[live].tobytes())
        self._posting_count = sum(map(len, self._postings.values()))
        self._removed_length = 0
