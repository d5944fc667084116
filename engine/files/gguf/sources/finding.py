"""From what a user types to a GGUF model's files."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from peerd.engine.files.gguf.header import MAGIC
from peerd.engine.files.gguf.sources import ollama
from peerd.engine.files.gguf.sources.file_names import has_gguf_suffix
from peerd.engine.files.gguf.sources.local import find_file, find_in_folder
from peerd.engine.files.gguf.sources.part import Found
from peerd.engine.files.gguf.sources.repository import Request, find_in_repository, is_known
from peerd.engine.files.sources import Source, check_revision
from peerd.protocol.engine import OnProgress
from peerd.protocol.errors import SetupError
from peerd.protocol.model import Manifest

_REPOSITORY = r"\w[\w.-]*/[\w.-]+"
_ON_THE_HUB = re.compile(rf"({_REPOSITORY})(?::(.*))?")
_LINK = re.compile(rf"(?:https?://)?(?:hf|huggingface)\.co/({_REPOSITORY})(.*)")
_LINKED_FILE = re.compile(r"/(?:blob|resolve)/([^/]+)/([^?]+)(?:\?.*)?")


def without_host(model: str) -> str:
    """A name as Ollama's users type it, or a link from a browser, as OWNER/REPO[:FILE][@REVISION]."""
    if os.path.exists(model) or not (link := _LINK.fullmatch(model)):
        return model
    if file := _LINKED_FILE.fullmatch(link[2]):
        return f"{link[1]}:{unquote(file[2])}@{unquote(file[1])}"
    return link[1] + link[2].removesuffix("/")


def find_by_name(model: str, expected: Manifest | None, progress: OnProgress) -> Found | None:
    """None if it takes a look at the folder or repository to tell what kind of model this is."""
    if os.path.exists(path := os.path.expanduser(model)):
        if os.path.isdir(path):
            return None
        if not (os.path.isfile(path) and _holds_gguf(path)):
            raise SetupError(
                f"{model} is a file, but not a GGUF file. Give one that is, or the folder that holds "
                "config.json and safetensors weights."
            )
        return find_file(Path(path))
    name, at, revision = model.partition("@")
    in_ollama = name.lower().startswith(ollama.PREFIX)
    if at and (in_ollama or os.path.isfile(os.path.expanduser(name))):
        raise SetupError(f"{name} is not on the Hub, so it has no revisions. Leave the revision out.")
    if in_ollama:
        return ollama.find_in_ollama(name[len(ollama.PREFIX) :])
    if (hub := _ON_THE_HUB.fullmatch(name)) and (hub[2] is not None or not has_gguf_suffix(name)):
        if at:
            check_revision(name, revision)
        request = Request(hub[1], None if hub[2] == "latest" else hub[2] or None, revision or None)
        if hub[2] is not None or is_known(request, expected):
            return find_in_repository(request, expected, progress)
    elif has_gguf_suffix(name):
        raise SetupError(
            f"There is no file {model}. Check the path, or name a model on the Hub as OWNER/REPO:Q4_K_M."
        )
    elif re.fullmatch(r"[\w.-]+:[\w.-]+", name):
        raise SetupError(
            f"There is no file or folder {name}. For a model in Ollama's store, write {ollama.PREFIX}{name}; "
            "for one on the Hub, OWNER/REPO:Q4_K_M."
        )
    return None


def find_in_source(source: Source, model: str, expected: Manifest | None, progress: OnProgress) -> Found:
    if source.revision is None:
        return find_in_folder(Path(source.name), source.files)
    return find_in_repository(Request(source.name, None, model.partition("@")[2] or None), expected, progress)


def _holds_gguf(path: str) -> bool:
    with open(path, "rb") as file:
        return has_gguf_suffix(path) or file.read(len(MAGIC)) == MAGIC
