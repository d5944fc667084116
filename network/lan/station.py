"""zeroconf on some of this machine's addresses. Every call blocks, and news comes on the library's thread."""

import secrets
from collections.abc import Callable, Collection, Sequence
from itertools import count, takewhile

from zeroconf import DNSQuestionType, ServiceBrowser, ServiceInfo, ServiceStateChange, Zeroconf

_SERVICE = "_peerd._udp.local."
_PIECE_BYTES = 250  # a string of a TXT record holds 255, with its key


class Station:
    def __init__(self, hosts: Sequence[str], hear: Callable[[str, bytes | None], None]) -> None:
        """`hear` gets a notice's name and its bytes, or None once it is withdrawn."""
        self._hear = hear
        self._posted: dict[bytes, ServiceInfo] = {}
        self._browser: ServiceBrowser | None = None
        # One family, because macOS cannot hear both on one socket.
        self._zeroconf = Zeroconf([host for host in hosts if ":" not in host] or list(hosts))
        if not self._zeroconf.engine.senders:  # the library would carry on in silence
            self.close()
            raise OSError(f"no multicast can be sent from {', '.join(hosts)}")

    def show(self, notices: Collection[bytes]) -> None:
        """A notice never changes under its name, so no cache can hold an older form of it."""
        for data in self._posted.keys() - notices:
            self._zeroconf.unregister_service(self._posted.pop(data))
        for data in notices:
            if data not in self._posted:
                starts = range(0, len(data), _PIECE_BYTES)
                pieces = {str(number): data[at : at + _PIECE_BYTES] for number, at in enumerate(starts)}
                info = ServiceInfo(_SERVICE, f"{secrets.token_hex(8)}.{_SERVICE}", 0, properties=pieces)
                self._posted[data] = info
                # A random name needs no probing, which takes a second.
                self._zeroconf.register_service(info, cooperating_responders=True)

    def ask(self) -> None:
        """A browser asks only in its first seconds, so a new one replaces it."""
        # An answer by unicast would reach only one of this machine's programs.
        browser = ServiceBrowser(self._zeroconf, _SERVICE, [self._note], question_type=DNSQuestionType.QM)
        old, self._browser = self._browser, browser
        if old is not None:
            old.cancel()

    def close(self) -> None:
        if self._browser is not None:
            self._browser.cancel()
        self._zeroconf.close()

    def _note(self, zeroconf: Zeroconf, service_type: str, name: str, state_change: object) -> None:
        if state_change is ServiceStateChange.Removed:
            return self._hear(name, None)
        info = ServiceInfo(_SERVICE, f"unnamed.{_SERVICE}")
        info.name = name  # the constructor raises at a malformed one, which would end the browser's thread
        info.load_from_cache(zeroconf)
        pieces = takewhile(bool, (info.properties.get(b"%d" % number) or b"" for number in count()))
        if data := b"".join(pieces):
            self._hear(name, data)
