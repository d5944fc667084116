"""The figures of the rows, which are kept between runs, and the table that shows them."""

import statistics
import sys
from collections.abc import Mapping
from pathlib import Path

import msgspec
import platformdirs

from bench.kernel import processor_name
from bench.machines.costs import Costs
from bench.machines.rig import Layout, Link
from bench.machines.rows import ROWS, Script
from bench.report import print_table, ratio_cells

RESULTS = platformdirs.user_cache_path("peerd") / "bench" / "machines.json"
_VERSION = 1


class Measured(msgspec.Struct, frozen=True):
    model: str
    speeds: dict[Layout, list[float]]  # tokens a second, in each round

    def ratios(self, layout: Layout) -> list[float]:
        return [two / one for two, one in zip(self.speeds[layout], self.speeds["one"], strict=True)]

    def median(self, layout: Layout) -> float:
        return statistics.median(self.speeds[layout])


class Figures(msgspec.Struct):
    version: int
    processor: str
    model: str
    link: Link
    rows: dict[str, Measured] = {}
    costs: Costs | None = None
    script: Script | None = None

    @classmethod
    def read(cls, path: Path) -> "Figures":
        try:
            return msgspec.json.decode(path.read_bytes(), type=cls)
        except (OSError, msgspec.DecodeError) as error:
            sys.exit(f"{path} holds no results of `python -m bench.machines`: {error}")

    @classmethod
    def load(cls, path: Path, model: str, link: Link) -> "Figures":
        """Earlier figures are kept only if they were taken under the same conditions."""
        conditions = _VERSION, processor_name(), model, link
        if path.exists() and msgspec.structs.astuple(earlier := cls.read(path))[:4] == conditions:
            return earlier
        return cls(*conditions)

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(msgspec.json.encode(self))


def print_ratios(rows: Mapping[str, Measured]) -> None:
    print_table(
        ["Row", "Model", "Two machines", "Tokens a second", "Ratio", "Range", "Target"],
        (
            [
                ROWS[name].title,
                measured.model.rpartition("/")[2],
                layout,
                f"{measured.median(layout):.1f} / {measured.median('one'):.1f}",
                *ratio_cells(measured.ratios(layout), ROWS[name].target),
            ]
            for name, measured in rows.items()
            for layout in ROWS[name].layouts[1:]
        ),
    )
