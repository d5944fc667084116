import signal
import subprocess
import sys

ENDS_IN_ORDER = """
import trio
from peerd.cli.signals import interruptible

async def main():
    with interruptible(), interruptible():
        print("running", flush=True)
        await trio.sleep_forever()
    await trio.sleep(0.1)
    print("ended")

trio.run(main)
"""


def test_a_flood_of_signals_is_one_interruption():
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", ENDS_IN_ORDER], text=True, **pipes) as process:
        process.stdout.readline()
        while process.poll() is None:
            process.send_signal(signal.SIGINT)
        assert (process.returncode, *process.communicate()) == (0, "ended\n", "")
