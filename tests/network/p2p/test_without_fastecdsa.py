"""An install from the wheel has only a placeholder for fastecdsa, which most of libp2p imports."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]

SCRIPT = """
import importlib, pkgutil, pytest, trio
import peerd.network
from tests.network.p2p.helpers import assert_works, client, connect, server

async def main():
    async with server() as listening, client() as dialling:
        await assert_works(*await connect(dialling, listening))

for module in pkgutil.walk_packages(peerd.network.__path__, "peerd.network."):
    importlib.import_module(module.name)
trio.run(main)
with pytest.raises(ImportError, match="left out"):
    import fastecdsa
"""


def test_the_network_never_loads_fastecdsa():
    environment = os.environ | {"PYTHONPATH": str(ROOT / "scripts/fastecdsa")}
    subprocess.run([sys.executable, "-B", "-c", SCRIPT], cwd=ROOT, env=environment, check=True)
