"""The kernel's rooms include only what `src/README.md` allows."""

import re
from pathlib import Path

SOURCE = Path(__file__).parents[3] / "engine/native/src"


def test_a_room_includes_only_those_above_it_and_parts_know_no_formats():
    rooms = re.findall(r"^- `(\w+)/`", (SOURCE / "README.md").read_text(), re.MULTILINE)
    assert sorted(rooms) == sorted(path.name for path in SOURCE.iterdir() if path.is_dir())
    for place, room in enumerate(rooms):
        allowed = set(rooms[: place + 1]) - ({"formats"} if room == "parts" else set())
        for path in (SOURCE / room).rglob("*.*"):
            assert set(re.findall(r'#include "(\w+)/', path.read_text())) <= allowed, path
