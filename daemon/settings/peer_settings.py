"""A peer's settings. Flags beat `PEERD_*` variables, which beat the TOML file."""

import difflib
import os
import re
import socket
import sys
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import platformdirs

from peerd.daemon.settings import values
from peerd.daemon.settings.decoding import decode_text
from peerd.protocol import limits
from peerd.protocol.errors import SetupError
from peerd.protocol.membership.contact import Address
from peerd.protocol.membership.invite import Invite
from peerd.protocol.model import Blocks
from peerd.protocol.requests.options import show
from peerd.protocol.weight_formats import QUANTIZED, WEIGHT_FORMATS, CacheDtype

FIRST_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # small enough to try anywhere
_CONFIG_BYTES = 2**20
_TOML_HINTS = {
    "\\": "Put a path with backslashes in 'single quotes'.",
    "\N{NO-BREAK SPACE}": "It has no-break spaces, as copied from a web page; retype them.",
    "\N{LEFT DOUBLE QUOTATION MARK}": "It has curly quotes; retype them as straight ones.",
}


class Option(NamedTuple):
    parse: Callable[[Any], Any]
    metavar: str  # empty for a switch
    help: str
    repeatable: bool = False


def default_state_dir() -> Path:
    """Machines that share a home directory each get their own. A Mac's name changes with its network."""
    folder = platformdirs.user_state_path("peerd")
    return folder if sys.platform == "darwin" else folder / socket.gethostname().partition(".")[0]


def default_name() -> str:
    return re.sub(r"[^\w-]|^-", "_", socket.gethostname().partition(".")[0])[:32] or "peer"


def _option(default: Any, parse: Callable[[Any], Any], metavar: str, help: str, *, many: bool = False) -> Any:
    return field(default=default, metadata={"option": Option(parse, metavar, help, many)})


@dataclass(frozen=True)
class Settings:
    model: str = _option(
        "",
        values.text,
        "MODEL",
        "A GGUF file, a Hugging Face name, a folder, or ollama:NAME. A peer that joins without one follows "
        "the swarm's.",
    )
    revision: str | None = _option(
        None,
        values.text,
        "REV",
        "The branch, tag or commit of MODEL on the Hub. Default: the swarm's, or else main.",
    )
    join: tuple[Invite, ...] = _option(
        (),
        values.invites,
        "INVITE",
        "Join the swarm of this invite. Without it, the peer starts a swarm, or returns to the one that its "
        "state folder remembers.",
        many=True,
    )
    pair: bool = _option(
        False,
        values.flag,
        "",
        "Join a swarm on this LAN without an invite: show a code, and wait for `swarmctl approve CODE` on a "
        "member. A peer that is in a swarm already returns to it, unless --new-swarm is given too.",
    )
    name: str | None = _option(
        None, values.peer_name, "NAME", "What the swarm calls this peer. Default: the host's name."
    )
    blocks: Blocks | Literal["auto"] | None = _option(
        "auto",
        values.blocks,
        "START:END|auto|none",
        "The blocks to hold, END not included. auto (the default) chooses them from this peer's memory "
        "and speed, and moves when the swarm needs it. none makes a peer that only takes requests.",
    )
    listen: values.Listen | None = _option(
        None,
        values.listen,
        "HOST[:PORT]",
        "Where to listen; 0.0.0.0 opens the peer to other machines, and port 0 picks a free one. "
        "Default: loopback, or the interface that reaches the invite's peer.",
    )
    announce: Address | None = _option(
        None,
        values.announce,
        "HOST:PORT",
        "The address that others are told to dial, behind port forwarding.",
    )
    no_lan: bool = _option(
        False, values.flag, "", "Do not announce this peer on the LAN, or look for members there."
    )
    state_dir: Path | None = _option(
        None, values.path, "DIR", "Keeps the peer's identity and swarm. Each peer on a machine needs its own."
    )
    new_swarm: bool = _option(
        False, values.flag, "", "Start a swarm with a new key, in place of the one that is remembered."
    )
    new_model: bool = _option(
        False, values.flag, "", "Let this peer bring a model that the swarm does not serve yet."
    )
    memory: int | None = _option(
        None,
        values.size,
        "SIZE",
        "Bounds weights plus cache on each device, like 6GB or 1.5GiB. The RAM is one, and holds what a GPU "
        "cannot of a GGUF model. Default: 80% of what is free.",
    )
    attn_cache_size: int | None = _option(
        None,
        values.size,
        "SIZE",
        "The cache's part of --memory. Default: room for 16,384 tokens, if it fits.",
    )
    disk: int | None = _option(
        None,
        values.size,
        "SIZE",
        "Bounds what peerd itself stores on this machine. The least recently used goes first, and never what "
        "a running peer uses. Default: no limit.",
    )
    max_length: int | None = _option(
        None,
        values.count(limits.PROMPT_TOKENS),
        "N",
        "The most tokens, prompt included, that one session may hold here. Default: the model's context.",
    )
    device: tuple[str, ...] = _option(
        ("auto",),
        values.devices,
        "D[,D...]",
        "Where the blocks run: auto (the default: every usable GPU, else the CPU), cpu, mps, cuda[:N] or, "
        "for a GGUF model, vulkan[:N]. Several fill in order, so cuda,cpu gives the CPU the blocks that the "
        "GPUs cannot hold. With a GGUF model, leave out cpu: the last GPU then uses the RAM, experts first.",
    )
    threads: int | None = _option(
        None, values.count(256), "N", "Compute threads. Default: one for each core."
    )
    engine: Literal["auto", "native", "llamacpp", "transformers"] = _option(
        "auto",
        values.choice("auto", "native", "llamacpp", "transformers"),
        "auto|native|llamacpp|transformers",
        "How to run the blocks. auto (the default) takes the native kernel wherever it applies. On a GPU, "
        "and for what the kernel lacks, it takes llama.cpp for a GGUF model and transformers for others.",
    )
    quantize: str = _option(
        "auto",
        values.choice("auto", *WEIGHT_FORMATS),
        "|".join(["auto", *WEIGHT_FORMATS]),
        "Round the weights as they load. "
        + "; ".join(f"{name} {WEIGHT_FORMATS[name].advice}" for name in QUANTIZED)
        + ". auto (the default) does as the swarm does.",
    )
    cache_dtype: CacheDtype = _option(
        "auto",
        values.choice(*get_args(CacheDtype)),
        "|".join(get_args(CacheDtype)),
        "float16 halves the native kernel's attention cache and is faster at long context. "
        "auto takes it with --quantize.",
    )
    draft: str | None = _option(
        None,
        values.text,
        "MODEL",
        "A small model with the same tokenizer. It guesses ahead for the requests that enter here, which "
        "can make them faster. It counts against --memory.",
    )
    embedding: str | None = _option(
        None,
        values.text,
        "MODEL",
        "An embedding model, a folder or a Hugging Face name, for --http to serve. It runs whole on this "
        "peer's CPU, and counts against --memory.",
    )
    adapter: tuple[tuple[str, str], ...] = _option(
        (),
        values.adapters,
        "NAME=MODEL",
        "Also serve this LoRA adapter, a folder or a Hugging Face name in peft's format, to requests that "
        "ask for NAME. It counts against --memory.",
        many=True,
    )
    http: Address | None = _option(
        None,
        values.http,
        "HOST:PORT",
        "Serve OpenAI's, Anthropic's and Ollama's APIs, a live page and metrics here, like 127.0.0.1:8000. "
        "Port 0 picks a free one.",
    )
    api_key: str | None = _option(
        None,
        values.api_key,
        "KEY",
        "The key that HTTP clients must send; required unless --http is on loopback. PEERD_API_KEY keeps "
        "it out of the list of processes.",
    )
    alias: tuple[str, ...] = _option(
        (),
        values.names,
        "NAME",
        "Let --http answer to this name too, for a client that insists on its own, like gpt-4o.",
        many=True,
    )
    http_allow: tuple[str, ...] = _option(
        (),
        values.sites,
        "ORIGIN|HOST",
        "Let the pages of an origin, like http://localhost:3000, use --http; or let a loopback gateway be "
        "called by another host name, like host.docker.internal.",
        many=True,
    )
    log_level: str = _option(
        "info", values.choice("debug", "info", "warning", "error"), "LEVEL", "debug, info, warning or error."
    )
    log_format: Literal["text", "json"] = _option(
        "text", values.choice("text", "json"), "text|json", "json writes one object a line."
    )


OPTIONS: dict[str, Option] = {setting.name: setting.metadata["option"] for setting in fields(Settings)}


def flag_of(name: str) -> str:
    return "MODEL" if name == "model" else "--" + name.replace("_", "-")


def parse_values(given: Mapping[str, Any], source: Callable[[str], str]) -> dict[str, Any]:
    """`source` names where a key was written, for messages."""
    parsed = {}
    for key, value in given.items():
        name = key.lower().replace("-", "_")
        if name not in OPTIONS:
            nearest = difflib.get_close_matches(name, OPTIONS, n=1, cutoff=0)[0]
            raise SetupError(f"{source(key)} is not a setting; the nearest is {nearest}.")
        if name in parsed:
            raise SetupError(f"{source(key)} is given twice, in two spellings; keep one.")
        try:
            parsed[name] = OPTIONS[name].parse(value)
        except ValueError as error:
            shown = "" if name in ("join", "api_key") else f" cannot be {show(value)}"  # both hold keys
            raise SetupError(f"{source(key)}{shown}: {str(error).rstrip('.')}.") from None
    return parsed


def parse_config(data: bytes, file: Path) -> dict[str, Any]:
    """Relative paths start at the file's, since a service is not started from there."""
    try:
        table = tomllib.loads(decode_text(data))
    except (ValueError, RecursionError) as error:
        hint = "".join(f" {advice}" for sign, advice in _TOML_HINTS.items() if sign.encode() in data)
        raise SetupError(f"{file} is not valid TOML: {error}.{hint}") from None
    parsed = parse_values(table, lambda key: f"{key!r} in {file}")
    if "state_dir" in parsed:
        parsed["state_dir"] = file.parent / parsed["state_dir"]
    for name in parsed.keys() & {"model", "draft", "embedding"}:
        parsed[name] = _beside(file, parsed[name])
    if "adapter" in parsed:
        parsed["adapter"] = tuple((name, _beside(file, model)) for name, model in parsed["adapter"])
    return parsed


def _beside(file: Path, model: str) -> str:
    """Without a leading dot or the ending of a file, it may be a Hub name."""
    is_path = model.startswith(".") or re.fullmatch(r"[^~:][^:]*\.gguf", model, re.IGNORECASE)
    return str(file.absolute().parent / model) if is_path else model


def read_config(file: Path) -> dict[str, Any]:
    try:
        with file.open("rb") as stream:
            data = stream.read(_CONFIG_BYTES + 1)
    except OSError as error:
        raise SetupError(f"cannot read the config file {file}: {error.strerror}.") from None
    if len(data) > _CONFIG_BYTES:
        raise SetupError(f"{file} is too large to be a config file; give a TOML file of settings.")
    return parse_config(data, file)


def config_file(flag: str | None, environment: Mapping[str, str]) -> Path | None:
    named = flag or environment.get("PEERD_CONFIG")
    return Path(os.path.expanduser(named)) if named else None


def variables_in(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name in OPTIONS if (value := environment.get(f"PEERD_{name.upper()}"))}


def given_values(
    flags: Mapping[str, Any], environment: Mapping[str, str], config: str | None = None
) -> dict[str, Any]:
    file = config_file(config, environment)
    return (
        (read_config(file) if file else {})
        | parse_values(variables_in(environment), lambda name: f"PEERD_{name.upper()}")
        | parse_values(flags, flag_of)
    )


def load_settings(
    flags: Mapping[str, Any], environment: Mapping[str, str], config: str | None = None
) -> Settings:
    return checked_settings(given_values(flags, environment, config))


def checked_settings(merged: Mapping[str, Any], *, returning: bool = False) -> Settings:
    """A peer that is `returning` to the swarm of its state folder needs neither a model nor an invite."""
    if re.fullmatch(r"peerd\d+_[a-z2-7]{64,}", merged.get("model", "")):  # which no message may repeat
        raise SetupError("that is an invite, not a model; put --join before it.")
    if "model" not in merged and merged.get("new_model"):
        raise SetupError("--new-model brings a model to the swarm; name it, or leave the option out.")
    if "model" not in merged and (merged.get("revision") or merged.get("adapter")):
        raise SetupError("--revision and --adapter belong to one model; name it too.")
    if "model" not in merged and not merged.get("join") and not merged.get("pair") and not returning:
        raise SetupError(
            f"no model was given. Start a swarm with one, as in `peerd {FIRST_MODEL}`, or join one with "
            "`peerd --pair`. See `peerd --help`."
        )
    if merged.get("new_swarm") and merged.get("join"):
        raise SetupError("--new-swarm starts a swarm and --join enters one; give only one of them.")
    if merged.get("embedding") and not merged.get("http"):
        raise SetupError("--embedding is served over HTTP; add `--http 127.0.0.1:8000`.")
    settings = Settings(**merged)
    try:
        values.at_revision(settings.model, settings.revision)
        for other in filter(None, [settings.draft, settings.embedding, *dict(settings.adapter).values()]):
            values.at_revision(other)
    except ValueError as error:
        raise SetupError(f"{error}.") from None
    return settings
