"""Counters as plain integers in memory that all the workers of one daemon share.

The memory holds a directory, which says what each cell counts, and a lane of cells for each
worker. A worker writes only to its own lane, so counting takes no lock, and a reader adds the
lanes up. A lane outlives its worker, and the directory is where labels are capped for everyone.
"""

import contextlib
import json
import mmap
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from enum import IntEnum
from typing import Final

from proxy.metrics.catalogue import CAPPED_LABELS, OTHER, Metric

#: Past this many series, a new one has `other` for each of its capped labels.
SERIES_MAX: Final = 10_000
LABEL_LENGTH_MAX: Final = 128
#: Room for those `other` series, whose remaining labels come from short lists of our own.
_SERIES_SPARE: Final = 2_000
_DIRECTORY_BYTES: Final = 8 * 2**20
_DIRECTORY_SPARE_BYTES: Final = 2**20
_CELL_BYTES: Final = 8
_REMEMBERED_MAX: Final = 2 * SERIES_MAX

Labels = tuple[str, ...]


class Level(IntEnum):
    """Cells that a worker sets rather than adds to. They are cleared when it dies."""

    PID = 0
    IN_FLIGHT = 1
    WAITING = 2
    SPOOLED_IN_MEMORY = 3
    RELOAD_FAILED = 4


#: Where a count goes if even the spare room is used up. Nobody reads it.
_NOWHERE: Final = len(Level)
_FIRST_CELL: Final = _NOWHERE + 32
_LANE_CELLS: Final = _FIRST_CELL + SERIES_MAX + _SERIES_SPARE


class Table:
    """Make it before forking; each worker then calls `take_lane`."""

    def __init__(self, lanes: int = 1, started_at: float = 0) -> None:
        self.started_at = started_at
        self.max_label_values = 1
        size = _CELL_BYTES + _DIRECTORY_BYTES + lanes * _LANE_CELLS * _CELL_BYTES
        self._memory = mmap.mmap(-1, size)
        # The system lets go of a file lock when its holder dies, as it would not of a semaphore.
        self._lock = tempfile.TemporaryFile() if lanes > 1 else None  # noqa: SIM115
        memory = memoryview(self._memory)
        self._length = memory[:_CELL_BYTES].cast("Q")
        self._directory = memory[_CELL_BYTES : _CELL_BYTES + _DIRECTORY_BYTES]
        cells = memory[_CELL_BYTES + _DIRECTORY_BYTES :].cast("Q")
        self._lanes = [cells[n * _LANE_CELLS : (n + 1) * _LANE_CELLS] for n in range(lanes)]
        self.take_lane(0)
        # This process's copy of the directory.
        self._read_to = 0
        self._next_cell = _FIRST_CELL
        self._series: dict[tuple[str, Labels], int] = {}
        self._values: dict[str, set[str]] = {label: set() for label in CAPPED_LABELS}
        self._remembered: dict[tuple[str, Labels], int] = {}

    def take_lane(self, lane: int) -> None:
        self.lane = lane
        #: This worker's own cells.
        self.cells = self._lanes[lane]

    def clear_levels(self, lane: int) -> None:
        for level in Level:
            self._lanes[lane][level] = 0

    def levels(self, level: Level) -> list[int]:
        return [lane[level] for lane in self._lanes]

    def set_cap(self, max_label_values: int) -> None:
        self.max_label_values = max_label_values
        self._remembered.clear()

    def capped(self, label: str, value: str) -> str:
        """The value, unless it is already clear that the label has no room for it."""
        known = self._values[label]
        if value in known or not value:
            return value
        fits = len(value) <= LABEL_LENGTH_MAX and value.isprintable()
        return value if fits and len(known) < self.max_label_values else OTHER

    def cell(self, metric: Metric, *labels: str) -> int:
        """The index of a series' first cell. A new series starts at zero."""
        cell = self._remembered.get((metric.name, labels))
        if cell is None:
            if len(self._remembered) >= _REMEMBERED_MAX:
                self._remembered.clear()
            cell = self._remembered[metric.name, labels] = self._find(metric, labels)
        return cell

    def add(self, metric: Metric, *labels: str, amount: int = 1) -> None:
        self.cells[self.cell(metric, *labels)] += amount

    def read(self) -> tuple[dict[str, list[tuple[Labels, int]]], list[list[int]]]:
        """Each metric's series with their first cells, and a copy of every lane."""
        with self._current():
            series = defaultdict(list)
            for (name, labels), cell in self._series.items():
                series[name].append((labels, cell))
        return series, [lane[: self._next_cell].tolist() for lane in self._lanes]

    def _find(self, metric: Metric, given: Labels) -> int:
        pairs = list(zip(metric.labels, given, strict=True))
        with self._current():
            labels = tuple(self.capped(k, v) if k in CAPPED_LABELS else v for k, v in pairs)
            if (metric.name, labels) not in self._series and not self._has_room(metric, False):
                labels = tuple(OTHER if v and k in CAPPED_LABELS else v for k, v in pairs)
            if (metric.name, labels) not in self._series and self._has_room(metric, True):
                self._append(metric, labels)
            return self._series.get((metric.name, labels), _NOWHERE)

    def _has_room(self, metric: Metric, spare: bool) -> bool:
        cells = _LANE_CELLS - (0 if spare else _SERIES_SPARE)
        # No line is anywhere near half of the spare bytes.
        length = _DIRECTORY_BYTES - _DIRECTORY_SPARE_BYTES // (2 if spare else 1)
        return self._next_cell + metric.width <= cells and self._read_to < length

    def _append(self, metric: Metric, labels: Labels) -> None:
        entry = [metric.name, metric.width, dict(zip(metric.labels, labels, strict=True))]
        line = json.dumps(entry).encode() + b"\n"
        self._directory[self._read_to : self._read_to + len(line)] = line
        # The length goes last, so a worker that dies here leaves no half of a line.
        self._length[0] = self._read_to + len(line)
        self._catch_up()

    def _catch_up(self) -> None:
        start, self._read_to = self._read_to, self._length[0]
        for line in bytes(self._directory[start : self._read_to]).splitlines():
            name, width, labels = json.loads(line)
            self._series[name, tuple(labels.values())] = self._next_cell
            self._next_cell += width
            for label, value in labels.items():
                if label in CAPPED_LABELS and value not in ("", OTHER):
                    self._values[label].add(value)

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        """Have the directory to ourselves, with our copy of it up to date."""
        if self._lock is None or sys.platform == "win32":
            yield
            return
        import fcntl

        fcntl.lockf(self._lock, fcntl.LOCK_EX)
        try:
            self._catch_up()
            yield
        finally:
            fcntl.lockf(self._lock, fcntl.LOCK_UN)
