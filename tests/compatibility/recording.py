"""Has the release write `recorded/`: `python -m tests.compatibility.recording`. Its keys are throwaways.

That is needed only if the tiny model changes. The config files there were written by hand.
"""

import json
import re
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path

from tests.compatibility.installations import HERE, RECORDED, install_release
from tests.models import TINY_VOCABULARY, save_tiny_llama
from tests.product.harness import GREEDY, wait_until

HUB_NAME = "peerd-tests/tiny-llama"
QUANTIZATIONS = ("none", "int8", "int4")
# The ports are below those that systems hand out by themselves.
PEERS = {"first": ("0:3", "127.0.0.1:17433"), "second": ("3:6", "127.0.0.1:17434")}
# The prompt spans several pages of the cache, and more than one run of the softmax.
_PROMPT = [n * n % TINY_VOCABULARY for n in range(300)]
REQUEST = {"prompt": _PROMPT, "max_new_tokens": 32, "logprobs": 20, **GREEDY}


def put_in_hub_cache(model, cache):
    """Gives `model` the name `HUB_NAME`, since a state folder would remember a folder's path.

    Returns the variables with which a peer finds it.
    """
    repository, revision = cache / f"models--{HUB_NAME.replace('/', '--')}", "0" * 40
    snapshot = shutil.copytree(model, repository / "snapshots" / revision)
    shutil.copy(RECORDED / "tokenizer.json", snapshot)  # its bytes depend on the version of `tokenizers`
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(revision)
    return {"HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "1"}


def flags_in(help_text):
    entries = re.findall(r"^  (-\S+(?: \S+)*)", help_text.partition("\nOptions:")[2], re.MULTILINE)
    return [flag for entry in entries for flag in re.findall(r"(?:^| )(--?[a-z][a-z-]*)", entry)]


def help_of(installation, command):
    return installation.run(*command.split(), "--help")


def _record_flags(release):
    listed = help_of(release, "swarmctl").partition("\nCommands:")[2]
    commands = ["peerd", "swarmctl", *(f"swarmctl {name}" for name in re.findall(r"\n  (\w+)", listed))]
    _write("flags.json", {command: flags_in(help_of(release, command)) for command in commands})


def _record_swarm(release, model, folder):
    variables = put_in_hub_cache(model, folder / "hub") | {"XDG_CACHE_HOME": str(folder / "cache")}
    with ExitStack() as stack:
        peers, join = {}, []
        for name, (blocks, address) in PEERS.items():
            options = ["--blocks", blocks, "--listen", address, "--quantize", "int8", *join]
            peers[name] = stack.enter_context(release.peer(HUB_NAME, folder / name, *options, **variables))
            join = ["--join", peers[name].wait_ready().invite]
        wait_until(lambda: peers["second"].id in (folder / "first" / "state.json").read_text())
    for name in peers:
        (RECORDED / name).mkdir(exist_ok=True)
        shutil.copyfile(folder / name / "state.json", RECORDED / name / "state.json")
    _write("peers.json", {name: {"id": peer.id, "invite": peer.invite} for name, peer in peers.items()})
    config = RECORDED / "joining.toml"
    config.write_text(re.sub(r"peerd1_\w+", peers["first"].invite, config.read_text()))


def _record_tokens(release, model, folder):
    tokens = {}
    for quantization in QUANTIZATIONS:
        options = ["--blocks", "0:6", "--listen", "127.0.0.1:0", "--quantize", quantization]
        with release.peer(model, folder / quantization, *options, XDG_CACHE_HOME=str(folder)) as peer:
            tokens[quantization] = release.ask(peer.wait_ready().invite, REQUEST)[0]["ids"]
    _write("tokens.json", tokens)


def _write(file, table):
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in table.items())
    (RECORDED / file).write_text(f"{{\n{lines}\n}}\n")


def recorded(file):
    return json.loads((RECORDED / file).read_text())


def main():
    release = install_release()
    with tempfile.TemporaryDirectory() as folder:
        model = save_tiny_llama(Path(folder) / "model")
        shutil.copy(model / "tokenizer.json", RECORDED)
        _record_swarm(release, model, Path(folder))
        _record_tokens(release, model, Path(folder))
    _record_flags(release)
    _write("names.json", dict(sorted(json.loads(release.run("python", HERE / "names.py")).items())))


if __name__ == "__main__":
    main()
