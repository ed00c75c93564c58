"""What one student's code may use. docs/grading.md states the same figures."""

from dataclasses import dataclass

MB = 2**20


@dataclass(frozen=True)
class Limits:
    seconds: float = 30  # a cell; see `Meter` for how they are counted
    memory: int = 2048 * MB  # a process, beyond what Python and torch take to start
    processes: int = 64
    scratch: int = 256 * MB  # of files
    text: int = 20_000  # characters that a cell prints; the rest is dropped, at no cost
    pictures: int = 2 * MB  # a cell; likewise

    @property
    def total_memory(self) -> int:
        """Of a kernel and all the processes that it starts."""
        return 2 * self.memory + 1024 * MB
