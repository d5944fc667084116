"""Calls to huggingface_hub that can be abandoned, and that fail with advice."""

import contextlib
import errno
import logging
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import TypeVar
from urllib.parse import quote

import huggingface_hub as hub
from huggingface_hub import constants, errors, utils

from peerd.protocol.engine import OnProgress
from peerd.protocol.errors import SetupError

T = TypeVar("T")

MAIN = constants.DEFAULT_REVISION
ANSWER_SECONDS = 10.0  # for each try at a question about a model or a file
QUESTION_RETRIES = 3  # after 1, 2 and 4 s, or as long as a rate limit says
POLL_SECONDS = 0.1

_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)
_PROXY_VARIABLES = ("all_proxy", "http_proxy", "https_proxy")
_LOG_IN = "run `hf auth login` or set HF_TOKEN"


class HubUnreachable(SetupError):
    """The Hub gave no answer, so a cached copy is the best there is."""


def describe(
    name: str, revision: str, progress: OnProgress, retries: int = QUESTION_RETRIES
) -> hub.ModelInfo:
    """The sizes and hashes of all files. `HfApi.model_info` asks the same, but only once."""
    url = f"{constants.ENDPOINT}/api/models/{name}"
    url += "" if revision == MAIN else f"/revision/{quote(revision, safe='')}"

    def ask() -> hub.ModelInfo:
        response = utils.http_backoff(  # type: ignore[attr-defined]
            "GET",
            url,
            params={"blobs": True},
            headers=utils.build_hf_headers(),  # type: ignore[attr-defined]
            timeout=ANSWER_SECONDS,
            max_retries=retries,
        )
        utils.hf_raise_for_status(response)  # type: ignore[attr-defined]
        return hub.ModelInfo(**response.json())  # type: ignore[no-untyped-call]

    return call_hub(ask, lambda: progress(f"Looking up {name}", 0, 0), name, revision, "its files")


def describe_file(name: str, revision: str, file: str, progress: OnProgress) -> hub.HfFileMetadata:
    url = hub.hf_hub_url(name, file, revision=revision)
    return call_hub(
        lambda: hub.get_hf_file_metadata(url, timeout=ANSWER_SECONDS, retry_on_errors=True),
        lambda: progress(f"Looking up {name}", 0, 0),
        name,
        revision,
        file,
    )


def call_hub(call: Callable[[], T], report: Callable[[], None], name: str, revision: str, file: str) -> T:
    """Runs on a thread that is left behind if `report` raises, since a blocked socket cannot be stopped."""
    answer: Future[T] = Future()

    def run() -> None:
        try:
            with explained(name, revision, file):
                answer.set_result(call())
        except SetupError as error:
            answer.set_exception(error)

    threading.Thread(target=run, name="hub", daemon=True).start()
    while wait([answer], POLL_SECONDS).not_done:
        report()
    return answer.result()


@contextlib.contextmanager
def explained(name: str, revision: str, file: str) -> Iterator[None]:
    """Around a call to the Hub, whose failure becomes a `SetupError`."""
    try:
        _prepare_library()
        yield
    except SetupError:
        raise
    except Exception as error:  # The Hub's transports share no base class for their errors.
        raise _explained(error, name, revision, file) from error


def _prepare_library() -> None:
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "Not enough free disk space", module="huggingface_hub")
    # Desktops write a SOCKS proxy as socks://, which httpx refuses.
    for variable, value in _proxies().items():
        if value.startswith("socks://"):
            os.environ[variable] = value.replace("socks", "socks5h", 1)


def _proxies() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if value and name.lower() in _PROXY_VARIABLES}


def no_room(file: str, reason: str) -> SetupError:
    return SetupError(
        f"Cannot save {file} in {constants.HF_HUB_CACHE}: {reason}. "
        "Make room on that disk and start again, or set HF_HUB_CACHE to another folder."
    )


def _explained(error: BaseException, name: str, revision: str, file: str) -> SetupError:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, SetupError):
        return error
    if isinstance(error, errors.OfflineModeIsEnabled):
        return HubUnreachable(
            f"{name} needs {file} of revision {revision} from the Hub, but offline mode is on. "
            "Unset HF_HUB_OFFLINE, or give a folder that holds the model."
        )
    if isinstance(error, errors.HfHubHTTPError):
        return _refusal(error, name, revision, file)
    if isinstance(error, OSError) and (error.filename or error.errno in _DISK_FAULTS):
        return no_room(file, str(error.strerror))
    if "No space left on device" in str(error):  # Xet's errors have no number.
        return no_room(file, "No space left on device")
    return _unreachable(name, file, str(error).partition("\n")[0] or type(error).__name__)


def _unreachable(name: str, file: str, reason: str) -> HubUnreachable:
    variables = " or ".join(sorted(_proxies()))  # never their values, which may hold a password
    proxy = f"the proxy in {variables}" if variables else "any proxy"
    return HubUnreachable(
        f"{name} needs {file} from {constants.ENDPOINT}, which cannot be reached ({reason}). "
        f"Check the connection and {proxy}, and try again, or give a folder that holds the model."
    )


def _refusal(error: errors.HfHubHTTPError, name: str, revision: str, file: str) -> SetupError:
    status = error.response.status_code
    if status == 429:
        return HubUnreachable(
            f"The Hub's rate limit (HTTP status 429) holds back {name}. Try again later; "
            f"for a higher limit, {_LOG_IN}."
        )
    if status == 401 and "Invalid credentials" in error.response.headers.get("X-Error-Message", ""):
        return SetupError(
            f"The Hub does not accept your token, which may have expired. To renew it, {_LOG_IN}."
        )
    if isinstance(error, errors.GatedRepoError):
        terms = f"{constants.ENDPOINT}/{name}"
        if hub.get_token():
            return SetupError(
                f"{name} is gated, and your token has no access to it. Accept its terms at {terms} "
                "with the account of HF_TOKEN or `hf auth login`, and let the token read gated models."
            )
        return SetupError(f"{name} is gated. Accept its terms at {terms}, then {_LOG_IN}.")
    if isinstance(error, errors.RevisionNotFoundError):
        return SetupError(f"{name} has no revision {revision}. Give one of its branches, tags or commits.")
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return SetupError(
            f"The Hub lacks {file} for this revision of {name}. Give a folder that holds the model instead."
        )
    if status == 403:
        return SetupError(
            f"The Hub refuses {file} for {name} (HTTP status 403). Check the spelling, and that your token "
            "and any proxy allow it, or give a folder that holds the model."
        )
    if status == 404 and revision != MAIN and not isinstance(error, errors.RepositoryNotFoundError):
        return SetupError(  # A mirror may not say which of the two it lacks.
            f"The Hub offers no revision {revision} of {name} (HTTP status 404). "
            "Check the spelling of both, or give another branch, tag or commit."
        )
    if status in (401, 404):
        return SetupError(
            f"{name} is not a folder, and the Hub offers no such model (HTTP status {status}). "
            f"Check the spelling; for a private model, {_LOG_IN}."
        )
    return _unreachable(name, file, f"HTTP status {status}")
