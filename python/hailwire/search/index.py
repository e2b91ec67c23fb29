"""An inverted index in NumPy arrays. It never changes, so any thread may search it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from hailwire.search import segments
from hailwire.search.entries import NUMBER_COUNT
from hailwire.search.segments import Segment

# As a length, this makes BM25 give zero, so a search needs no filter for removed entries.
REMOVED = math.inf
# What CPython spends beside the arrays' data, measured with tracemalloc.
INDEX_BYTES = 650
SEGMENT_BYTES = 600

Slots = NDArray[np.intp]
Mask = NDArray[np.bool_]
Change = tuple[int, bytes | None, bytes | None]
"""A key, its packed entry or None to remove it, and its vector."""


@dataclass(frozen=True, slots=True)
class Filter:
    labels: Sequence[int] = ()
    """An entry needs all of these."""
    excluded_labels: Sequence[int] = ()
    ranges: Sequence[tuple[int, float, float]] = ()
    """Each is the index of a number, its inclusive minimum and its exclusive maximum."""
    any_labels: Sequence[int] | None = None
    """Unless this is None, an entry needs one of these."""


@dataclass(slots=True, eq=False)
class Index:
    """Each array has an element for each slot. Later entries have higher slots."""

    keys: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    numbers: NDArray[np.float64] = field(default_factory=lambda: np.empty((0, NUMBER_COUNT)))
    lengths: NDArray[np.float32] = field(default_factory=lambda: np.empty(0, np.float32))
    parts: Sequence[Segment] = ()
    live_count: int = field(init=False)
    live_length: float = field(init=False)
    size_bytes: int = field(init=False)

    def __post_init__(self) -> None:
        live = self.lengths[self.lengths != REMOVED]
        self.live_count, self.live_length = len(live), float(live.sum(dtype=np.float64))
        arrays = [self.keys, self.numbers, self.lengths, *(a for p in self.parts for a in p)]
        fixed = INDEX_BYTES + SEGMENT_BYTES * len(self.parts)
        self.size_bytes = fixed + sum(each.nbytes for each in arrays)

    def changed(self, changes: Sequence[Change]) -> "Index":
        """A new index with these entries replacing any of the same keys. Keys must be distinct."""
        keys, numbers, parts, lengths = self.keys, self.numbers, self.parts, self.lengths.copy()
        lengths[np.isin(keys, [change[0] for change in changes])] = REMOVED
        added = [change for change in changes if change[1] is not None]
        for start in range(0, len(added), segments.MAX_ENTRIES):
            new_keys, entries, vectors = zip(*added[start:][: segments.MAX_ENTRIES], strict=True)
            segment, new_numbers, new_lengths = segments.unpack(entries, vectors, len(keys))
            parts = segments.extended(parts, segment)
            keys, numbers = np.append(keys, new_keys), np.concatenate([numbers, new_numbers])
            lengths = np.append(lengths, new_lengths)
        index, is_live = Index(keys, numbers, lengths, parts), lengths != REMOVED
        held = len(keys) + sum(len(each.codes) for each in parts)
        dead = len(keys) - index.live_count
        if dead and (dead > index.live_count or held > 4 * (index.live_count + index.live_length)):
            parts = segments.without_removed(parts, is_live)
            return Index(keys[is_live], numbers[is_live], lengths[is_live], parts)
        return index

    def postings(self, codes: Sequence[int]) -> list[tuple[NDArray[np.int32], NDArray[np.uint16]]]:
        """For each code, the slots that have it, in order, and how often. Some may be removed."""
        bounds = np.array([codes, [code + 1 for code in codes]], np.int64)
        found = [
            [(part.slots[start:end], part.counts[start:end]) for start, end in spans]
            for part in self.parts
            if (spans := part.codes.searchsorted(bounds).T.tolist())
        ]
        if len(found) == 1:
            return found[0]
        return [
            (np.concatenate([slots for slots, _ in each]), np.concatenate([n for _, n in each]))
            for each in zip(*found, strict=True)
        ]

    def holders(self, labels: NDArray[np.int64]) -> tuple[Slots, Slots]:
        """Pairs of a position in `labels` and a live slot that has that label."""
        positions, slots = [np.empty(0, np.intp)], [np.empty(0, np.intp)]
        for part in self.parts:
            starts = part.codes.searchsorted(labels)
            sizes = part.codes.searchsorted(labels, "right") - starts
            positions.append(np.arange(len(labels)).repeat(sizes))
            firsts = (starts - sizes.cumsum() + sizes).repeat(sizes)
            slots.append(part.slots[firsts + np.arange(len(firsts))].astype(np.intp))
        is_live = self.lengths[found := np.concatenate(slots)] != REMOVED
        return np.concatenate(positions)[is_live], found[is_live]

    def holders_from(self, first: int, count: int) -> tuple[Slots, NDArray[np.int64]]:
        """Pairs of a slot and n, for the labels `first + n` below `count`. Some may be removed."""
        slots, offsets = [np.empty(0, np.intp)], [np.empty(0, np.int64)]
        for part in self.parts:
            span = slice(*part.codes.searchsorted([first, first + count]))
            slots.append(part.slots[span].astype(np.intp))
            offsets.append(part.codes[span] - first)
        return np.concatenate(slots), np.concatenate(offsets)

    def labelled(self, labels: Iterable[int]) -> Slots:
        """The live slots with any of these labels."""
        return np.unique(self.holders(np.fromiter(labels, np.int64))[1])

    def allowed(self, wanted: Filter) -> Mask:
        mask: Mask = self.lengths != REMOVED
        for slots, _ in self.postings(wanted.labels) if wanted.labels else ():
            has_label = np.zeros_like(mask)
            has_label[slots] = True
            mask &= has_label
        for slots, _ in self.postings(wanted.excluded_labels) if wanted.excluded_labels else ():
            mask[slots] = False
        if wanted.any_labels is not None:
            has_label = np.zeros_like(mask)
            has_label[self.labelled(wanted.any_labels)] = True
            mask &= has_label
        for column, least, below in wanted.ranges:
            mask &= (self.numbers[:, column] >= least) & (self.numbers[:, column] < below)
        return mask

    def similarities(self, vector: NDArray[np.float32]) -> NDArray[np.float32]:
        """Exactly zero for an entry that has no vector."""
        return np.concatenate(
            [
                part.vectors @ vector
                if part.vectors.shape[1] == len(vector)
                else np.zeros(len(part.vectors), np.float32)
                for part in self.parts
            ]
        )
