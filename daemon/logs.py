"""Logs, on stderr through structlog. They carry neither prompts nor keys."""

import sys
from typing import TextIO, cast

import structlog
from structlog.typing import EventDict, FilteringBoundLogger, Processor, WrappedLogger

from peerd.daemon.spool import Spool


def _escape_controls(_: WrappedLogger, __: str, event: EventDict) -> EventDict:
    """A reason that another peer wrote must not forge a line or steer the terminal."""
    return {
        key: repr(value) if isinstance(value, str) and not value.isprintable() else value
        for key, value in event.items()
    }


def _processors(form: str) -> list[Processor]:
    if form == "json":
        return [
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            structlog.processors.JSONRenderer(),
        ]
    renderer = structlog.dev.ConsoleRenderer(
        colors=sys.stderr.isatty(),
        pad_event_to=16,
        sort_keys=False,
        exception_formatter=structlog.dev.plain_traceback,
    )
    stamp = structlog.processors.TimeStamper(fmt="%Y-%m-%d %H:%M:%S.%f", utc=False)
    return [structlog.processors.add_log_level, stamp, _escape_controls, renderer]


class _Stderr:
    """Without a spool, it looks `sys.stderr` up at each line, because a progress bar replaces that."""

    def __init__(self, spool: Spool | None = None) -> None:
        self._spool = spool

    def msg(self, line: str) -> None:
        (self._spool or sys.stderr).write(line + "\n")

    debug = info = warning = error = msg


def spool_for(stream: TextIO, form: str) -> Spool:
    """It reports dropped lines in the log's own form, at any level."""
    unfiltered = structlog.make_filtering_bound_logger("debug")
    wording = structlog.wrap_logger(structlog.ReturnLogger(), _processors(form), unfiltered)
    return Spool(stream, lambda count: wording.warning("log lines dropped", lines=count))


def make_logger(level: str, form: str, spool: Spool | None = None) -> FilteringBoundLogger:
    """A program that has configured structlog keeps its own way of logging."""
    if structlog.is_configured():
        return cast(FilteringBoundLogger, structlog.get_logger("peerd"))
    filtering = structlog.make_filtering_bound_logger(level)
    logger = structlog.wrap_logger(_Stderr(spool), _processors(form), filtering)
    return cast(FilteringBoundLogger, logger.bind())


def configure_logging(level: str, form: str) -> None:
    """For a process of our own, where every module's logger should look the same."""
    filtering = structlog.make_filtering_bound_logger(level)
    structlog.configure(
        _processors(form), filtering, logger_factory=lambda *_: _Stderr(), cache_logger_on_first_use=True
    )
