"""Requests to the Hub that can be abandoned, wait out rate limits, and fail with advice."""

import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

import huggingface_hub as hub
from huggingface_hub import constants, errors

from peerd.protocol.engine import Progress
from peerd.protocol.errors import SetupError

T = TypeVar("T")

ANSWER_SECONDS = 10.0  # for a question about a model or a file; a download may take any time
RATE_LIMIT_SECONDS = 600.0  # of waiting for one request: two of the Hub's windows
FIRST_PAUSE_SECONDS = 1.0  # doubles with each failure in a row
POLL_SECONDS = 0.1

_LOG_IN = "run `hf auth login` or set HF_TOKEN"


class HubUnreachable(SetupError):
    """The Hub gave no answer, so a cached copy is the best there is."""


class RateLimited(HubUnreachable):
    def __init__(self, message: str, seconds: int) -> None:
        super().__init__(message)
        self.seconds = seconds  # 0 if the Hub names no time


class RateLimitWait:
    """The waiting that one request may do."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._left = RATE_LIMIT_SECONDS
        self._least = FIRST_PAUSE_SECONDS

    def sit_out(self, limit: RateLimited) -> None:
        seconds = max(limit.seconds, self._least)
        if seconds > self._left:
            raise limit
        self._left -= seconds
        self._least *= 2
        pause(seconds, lambda: self._progress(f"Rate limited by the Hub for {seconds:g} s", 0, 0))


def pause(seconds: float, report: Callable[[], None]) -> None:
    """Keeps reporting, since that is where a cancelled load gives up."""
    end = time.monotonic() + seconds
    report()
    while (left := end - time.monotonic()) > 0:
        time.sleep(min(left, POLL_SECONDS))
        report()


def start(call: Callable[[], T]) -> Future[T]:
    """Runs on a thread that can be left behind, since a blocked socket or name lookup cannot be stopped."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="hub", daemon=True).start()
    return future


def ask(name: str, call: Callable[[], T], progress: Progress, file: str = "its files") -> T:
    rate_limit = RateLimitWait(progress)
    while True:
        deadline = time.monotonic() + ANSWER_SECONDS
        answer = start(call)
        while wait([answer], POLL_SECONDS).not_done:
            progress(f"Looking up {name}", 0, 0)
            if time.monotonic() > deadline:
                raise unreachable(name, file, f"no answer in {ANSWER_SECONDS:g} s")
        try:
            return result(answer, name, file)
        except RateLimited as limit:
            rate_limit.sit_out(limit)


def result(future: Future[T], name: str, file: str) -> T:
    try:
        return future.result()
    except errors.HfHubHTTPError as error:
        raise _refusal(error, name, file) from error
    except Exception as error:  # The Hub's transports share no base class for their errors.
        raise unreachable(name, file, str(error).partition("\n")[0] or type(error).__name__) from error


def unreachable(name: str, file: str, reason: str) -> HubUnreachable:
    return HubUnreachable(
        f"{name} needs {file} from {constants.ENDPOINT}, which cannot be reached ({reason}). "
        "Check the connection and try again, or give a folder that holds the model."
    )


def _refusal(error: errors.HfHubHTTPError, name: str, file: str) -> SetupError:
    status, headers = error.response.status_code, error.response.headers
    if status == 429:
        reset = re.search(r"\bt=([0-9]{1,9})", headers.get("RateLimit", ""))
        named = re.fullmatch(r"([0-9]{1,9})", headers.get("Retry-After", "")) or reset
        seconds = int(named[1]) if named else 0
        return RateLimited(
            f"The Hub's rate limit (HTTP status 429) holds back {name}. Try again "
            f"{f'in {seconds} s' if seconds else 'later'}; for a higher limit, {_LOG_IN}.",
            seconds,
        )
    if status == 401 and "Invalid credentials" in headers.get("X-Error-Message", ""):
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
    if isinstance(error, errors.RevisionNotFoundError | errors.RemoteEntryNotFoundError):
        return SetupError(
            f"The Hub lacks {file} for this revision of {name}. Give a folder that holds the model instead."
        )
    if status == 403:
        return SetupError(
            f"The Hub refuses {file} for {name} (HTTP status 403). Check the spelling, and that your token "
            "and any proxy allow it, or give a folder that holds the model."
        )
    if status in (401, 404):
        return SetupError(
            f"{name} is not a folder, and the Hub offers no such model (HTTP status {status}). "
            f"Check the spelling; for a private model, {_LOG_IN}."
        )
    return unreachable(name, file, f"HTTP status {status}")
