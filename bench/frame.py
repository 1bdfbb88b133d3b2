"""What every row of the benchmark is made of: samples, figures, and lines of the table."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass

# Lets the kernel finish what the last run left it, which would be charged to the next one.
PAUSE_SECONDS = 0.05


@dataclass(frozen=True)
class Bench:
    """What a row is given. All that it puts on `cleanup` is undone before the next row."""

    quick: bool
    cleanup: ExitStack

    def size(self, full: int, *, quick: int) -> int:
        return quick if self.quick else full


@dataclass(frozen=True)
class Figure:
    name: str
    samples: list[float]
    unit: str = "ms"

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def p99(self) -> float:
        """By nearest rank, so the largest of fewer than 100 samples."""
        return sorted(self.samples)[math.ceil(0.99 * len(self.samples)) - 1]


@dataclass(frozen=True)
class Line:
    """The goal bounds the ratio of the two medians, or with no `other`, our own median."""

    work: str
    ours: Figure
    other: Figure | None = None
    at_most: float | None = None
    at_least: float | None = None

    @property
    def outcome(self) -> float:
        return self.ours.median / (self.other.median if self.other else 1)

    @property
    def met(self) -> bool:
        too_high = self.at_most is not None and self.outcome > self.at_most
        too_low = self.at_least is not None and self.outcome < self.at_least
        return not (too_high or too_low)


Row = Callable[[Bench], Iterator[Line]]


def milliseconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return (time.perf_counter() - start) * 1000


def in_turn(runs: int, rivals: Mapping[str, Callable[[], float]], unit: str = "ms") -> list[Figure]:
    """Samples each rival `runs` times, after one run to warm up.

    They take turns, so that a busy moment on the machine falls on all alike.
    """
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(1 + runs):
        for name, sample in rivals.items():
            time.sleep(PAUSE_SECONDS)
            samples[name].append(sample())
    return [Figure(name, values[1:], unit) for name, values in samples.items()]
