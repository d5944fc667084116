"""Who may use the gateway: the key, and the checks that keep other sites' pages out."""

import hashlib
import hmac
import re
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.types import Scope

from peerd.daemon.gateway.error_bodies import ApiError
from peerd.protocol.requests.options import show

_LOOPBACK_NAME = re.compile(r"(.+\.)?localhost|127(\.[0-9]{1,3}){3}|\[::1\]|0\.0\.0\.0")


def needs_key(path: str) -> bool:
    return path not in ("/", "/health", "/ready") and not path.startswith("/static/")


def _digest(key: str) -> bytes:
    """Digests are compared, so that the time taken does not even tell the key's length."""
    return hashlib.sha256(key.encode()).digest()


class Access:
    def __init__(self, key: str | None, allowed: Sequence[str], *, loopback: bool) -> None:
        self.origins = [name for name in allowed if "://" in name]
        self._hosts = [name for name in allowed if "://" not in name]
        self._key = _digest(key) if key else None
        self._loopback = loopback

    def check_site(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "").lower(), headers.get("origin", "").lower()
        name = re.sub(r":[0-9]*$", "", host)
        # Any site can point a name of its own at loopback. Other addresses have a key, and many names.
        if self._loopback and not (_LOOPBACK_NAME.fullmatch(name) or name in self._hosts):
            advice = "add that name to the peer's --http-allow if it is yours"
            raise ApiError(403, "host_not_allowed", f"this gateway is not called {show(name)}; {advice}")
        if origin:
            foreign = origin not in (f"http://{host}", f"https://{host}", *self.origins)
        else:  # browsers name no origin when a page embeds an address
            embedded = headers.get("sec-fetch-dest", "document") != "document"
            foreign = embedded and headers.get("sec-fetch-site") in ("cross-site", "same-site")
        if foreign:
            raise ApiError(
                403,
                "origin_not_allowed",
                f"pages of {show(origin) if origin else 'other sites'} may not use this gateway; "
                "its owner can allow them with `--http-allow ORIGIN`",
            )

    def check_key(self, scope: Scope) -> None:
        if self._key is None or not needs_key(scope["path"]):
            return
        headers = Headers(scope=scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        if not any(hmac.compare_digest(_digest(each.strip()), self._key) for each in given):
            advice = "send the peer's --api-key as `Authorization: Bearer KEY` or as `x-api-key`"
            raise ApiError(401, "invalid_api_key", f"the API key is missing or wrong; {advice}")
