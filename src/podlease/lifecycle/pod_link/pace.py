"""The measured speed of the link to a pod, and the size of piece that suits it."""

import statistics
from collections import deque
from collections.abc import Awaitable
from typing import TypeVar

from podlease.errors import NetworkError
from podlease.shared.messages import PIECE_BYTES
from podlease.world import monotonic

T = TypeVar("T")

# A piece should take about this long. It is what a cut link loses, and what other requests wait behind.
PIECE_SECONDS = 4
# The first piece holds the smallest files, so it must be quick on the slowest link.
_FIRST_PIECE_BYTES = 32 * 2**10
_LEAST_PIECE_BYTES = 16 * 2**10
_MOST_GROWTH = 8


class Pace:
    """One direction of the link. Pieces start small, and grow or shrink with the time that they take."""

    def __init__(self) -> None:
        self.piece_bytes = _FIRST_PIECE_BYTES
        self._speeds: deque[float] = deque(maxlen=5)

    @property
    def bytes_per_second(self) -> float | None:
        """The speed of the last few pieces, or None until one was long enough to tell."""
        return statistics.median_high(self._speeds) if self._speeds else None

    def piece_within(self, seconds: float) -> int:
        """The size of a piece that should arrive well within that time."""
        share = min(1, seconds / (2 * PIECE_SECONDS))
        return max(_LEAST_PIECE_BYTES, int(self.piece_bytes * share))

    async def timed(self, size: int, transfer: Awaitable[T]) -> T:
        """Carry a piece of that size, and learn from how it went."""
        began = monotonic()
        try:
            answer = await transfer
        except NetworkError:
            self.piece_bytes = max(_LEAST_PIECE_BYTES, self.piece_bytes // 4)
            raise
        self.record(size, monotonic() - began)
        return answer

    def record(self, size: int, seconds: float) -> None:
        if size < self.piece_bytes / _MOST_GROWTH:  # The round trip takes most of a small piece's time.
            return
        speed = size / max(seconds, 0.001)
        if seconds >= 1 or size >= PIECE_BYTES / 2:
            self._speeds.append(speed)
        largest = min(PIECE_BYTES, self.piece_bytes * _MOST_GROWTH)
        self.piece_bytes = max(_LEAST_PIECE_BYTES, min(largest, int(speed * PIECE_SECONDS)))
