import importlib.util
import sys

from peerd.engine.installer import pip_install


def test_advice_installs_into_this_environment_whichever_tool_made_it(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/my tools/python")
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    assert pip_install("x") == "'/my tools/python' -m pip install x"
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert pip_install("x") == "uv pip install --python '/my tools/python' x"
    (tmp_path / "pipx_metadata.json").touch()
    assert pip_install("x") == f"pipx runpip {tmp_path.name} install x"
