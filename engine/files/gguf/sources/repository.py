"""Chooses among the GGUF models of a repository on the Hub."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
from huggingface_hub import constants, errors, utils

from peerd.engine.files.gguf.sources import file_names
from peerd.engine.files.gguf.sources.part import Found
from peerd.engine.files.gguf.sources.ranges import RemoteFile
from peerd.engine.files.gguf.sources.remote import RemotePart
from peerd.engine.files.hub_cache import commit_named, is_sha256, snapshot_of, tag_of
from peerd.engine.files.hub_requests import MAIN, QUESTION_RETRIES, HubUnreachable, describe, describe_file
from peerd.engine.files.memo import file_hash, recall, remember
from peerd.engine.files.notices import notices
from peerd.protocol.engine import OnProgress
from peerd.protocol.errors import SetupError
from peerd.protocol.model import REVISION, Manifest


class _File(NamedTuple):
    sha256: str | None
    size: int | None


class _Listing(NamedTuple):
    commit: str
    files: Mapping[str, _File]


class _Chosen(msgspec.Struct, frozen=True):
    name: str
    files: list[RemoteFile]
    others: list[str]  # that the user might have named, had they named any
    cached_commit: str | None  # what the Hub's cache called the revision at the time


class Request(NamedTuple):
    repository: str
    choice: str | None  # a quantisation, or a file
    revision: str | None

    def key(self, swarms: Manifest | None) -> str:
        """What is chosen for a swarm is kept apart, so that joining one leaves the name's meaning alone."""
        asked = f"{self.repository} {(self.choice or '').upper()} {self.revision}"
        return f"gguf {constants.ENDPOINT} {asked} {swarms.digest if swarms else ''}"


def is_known(request: Request, expected: Manifest | None) -> bool:
    """Whether an earlier start has found it to be a GGUF model."""
    return _recall(request, expected) is not None


def find_in_repository(request: Request, expected: Manifest | None, progress: OnProgress) -> Found:
    """Asks the Hub only about what no earlier start has chosen."""
    try:
        utils.validate_repo_id(request.repository)  # type: ignore[attr-defined]
    except errors.HFValidationError as error:
        raise SetupError(f"{request.repository!r} is not a Hub name of the form owner/name.") from error
    chosen = known = _recall(request, expected)
    cached_commit = commit_named(request.repository, request.revision or MAIN)
    if known is None or not _stands(known, expected, cached_commit):
        try:
            chosen = _choose(request, _list(request, expected, progress), expected, cached_commit, progress)
        except HubUnreachable:
            if known is None:
                raise
    assert chosen is not None
    if chosen != known:
        remember(request.key(expected), chosen)
    if chosen.others:
        notices().info(f"using {chosen.name}; the repository also has {', '.join(chosen.others)}")
    return Found(chosen.name, [RemotePart(file) for file in chosen.files], chosen.files[0].commit)


def _recall(request: Request, expected: Manifest | None) -> _Chosen | None:
    return recall(request.key(expected), _Chosen) or recall(request.key(None), _Chosen)


def _stands(known: _Chosen, expected: Manifest | None, cached_commit: str | None) -> bool:
    """Another commit in the Hub's cache means that the user has updated the model since."""
    if expected:
        return {file.sha256 for file in known.files} == set(expected.files.values())
    return cached_commit in (None, known.cached_commit, known.files[0].commit)


def _list(request: Request, expected: Manifest | None, progress: OnProgress) -> _Listing:
    """Without a revision, it is the swarm's, or else the main branch, whose commit a mirror may not know."""
    same = expected and expected.name.partition(":")[0].lower() == request.repository.lower()
    swarms = expected.revision if expected and same else None
    if request.revision is None and swarms and re.fullmatch(REVISION, swarms):
        with suppress(SetupError):
            return _list_revision(request.repository, swarms, progress)
    return _list_revision(request.repository, request.revision or MAIN, progress)


def _list_revision(repository: str, revision: str, progress: OnProgress) -> _Listing:
    cached = _cached_files(repository, revision)
    try:
        info = describe(repository, revision, progress, retries=1 if cached else QUESTION_RETRIES)
    except HubUnreachable:
        if not cached:
            raise
        files = {
            file: _File(
                tag if is_sha256(tag := tag_of(path)) else file_hash(path, progress), path.stat().st_size
            )
            for file, path in cached.items()
        }
        return _Listing(commit_named(repository, revision) or revision, files)
    listed = {
        file.rfilename: _File(file.lfs.sha256 if file.lfs else None, file.size)
        for file in info.siblings or ()
    }
    return _Listing(info.sha or revision, listed)


def _cached_files(repository: str, revision: str) -> dict[str, Path]:
    snapshot = snapshot_of(repository, revision)
    paths = (path for path in snapshot.rglob("*") if file_names.has_gguf_suffix(path.name) and path.is_file())
    return {str(path.relative_to(snapshot)): path for path in paths}


def _choose(
    request: Request,
    listing: _Listing,
    expected: Manifest | None,
    cached_commit: str | None,
    progress: OnProgress,
) -> _Chosen:
    repository, choice = request.repository, request.choice
    models = file_names.models_among(listing.files, repository)
    names = {model: file_names.shortest_choice(model, models) for model in models}
    fitting = file_names.matching(models, choice) if choice else models
    swarms = set(expected.files.values()) if expected else set()
    hashes = {path: file.sha256 for path, file in listing.files.items()}
    fitting = [model for model in fitting if hashes.get(model.files[0]) in swarms][:1] or fitting
    if choice and len(fitting) != 1:
        raise SetupError(
            f"{repository} has {'several models that fit' if fitting else 'no model'} {choice}. "
            f"After the colon, give one of {', '.join(names[model] for model in fitting or models)}."
        )
    model = file_names.usual(fitting)
    if lacking := [file for file in model.files if file not in listing.files]:
        raise SetupError(f"{repository} lacks {lacking[0]}. Use another quantisation or repository.")
    files = [_pinned(repository, listing, file, progress) for file in model.files]
    others = [] if choice else [names[other] for other in models if other != model]
    return _Chosen(f"{repository}:{names[model]}", files, others, cached_commit)


def _pinned(repository: str, listing: _Listing, path: str, progress: OnProgress) -> RemoteFile:
    sha256, size = listing.files[path]
    if not is_sha256(sha256) or size is None:  # Some mirrors list only names.
        described = describe_file(repository, listing.commit, path, progress)
        sha256, size = described.etag, described.size
    if not sha256 or not is_sha256(sha256) or size is None:
        raise SetupError(
            f"{constants.ENDPOINT} gives no SHA-256 or size for {path} of {repository}. "
            "Download the file, and give its path."
        )
    return RemoteFile(repository, listing.commit, path, sha256, size)
