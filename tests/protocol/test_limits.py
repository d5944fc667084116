import re
from pathlib import Path

from peerd.protocol import limits


def test_the_manual_gives_every_limit_with_its_value():
    page = (Path(__file__).parents[2] / "docs" / "limits.md").read_text()
    rows = re.findall(r"^\| `([A-Z_]+)` \| ([\d,.]+)( MiB)? \|", page, re.MULTILINE)
    documented = {name: float(value.replace(",", "")) * (2**20 if unit else 1) for name, value, unit in rows}
    assert documented == {name: value for name, value in vars(limits).items() if name.isupper()}
