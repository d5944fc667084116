"""What every benchmark prints: a Markdown table, and the correctness conditions that failed."""

import argparse
import statistics
import sys
from collections.abc import Iterable, Sequence

from bench.kernel import processor_name


def parser_for(method: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(description=method, formatter_class=argparse.RawDescriptionHelpFormatter)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def note(text: str) -> None:
    """Progress goes to stderr, so that stdout is the report alone."""
    print(text, file=sys.stderr, flush=True)


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"


def verdict(target: str, met: bool) -> str:
    return f"{target}: {'met' if met else 'MISSED'}"


def ratio_cells(ratios: Sequence[float], target: float | None) -> list[str]:
    """The median of the rounds' ratios, their range, and the verdict."""
    ratio = statistics.median(ratios)
    goal = verdict(str(target), ratio >= target) if target else ""
    return [f"{ratio:.2f}", f"{min(ratios):.2f} to {max(ratios):.2f}", goal]


def print_heading(subject: str) -> None:
    print(f"{subject}, on {processor_name()}")


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    if lines := list(rows):
        print()
        for cells in [header, ["---"] * len(header), *lines]:
            print(f"| {' | '.join(map(str, cells))} |")


class Conditions:
    """A missed target is only reported. A failed condition voids the figures, and the run exits 1."""

    def __init__(self) -> None:
        self.failures: list[str] = []

    def require(self, holds: object, otherwise: str) -> None:
        if not holds:
            note(f"FAILED: {otherwise}")
            self.failures.append(otherwise)

    def exit(self) -> None:
        for failure in self.failures:
            print(f"\nFAILED: {failure}")
        sys.exit(1 if self.failures else 0)
