"""A user's systemd unit."""

import re

import platformdirs

from peerd.cli.service.job import RESTART_SECONDS, STOP_SECONDS, Job
from peerd.cli.service.unit import Unit
from peerd.protocol.errors import InvalidRequest

_TEMPLATE = """\
[Unit]
Description=peerd

[Service]
ExecStart={command}
{variables}SyslogIdentifier={name}
# The ready line holds the swarm's key.
StandardOutput=null
StandardError=journal
Restart=on-failure
RestartSec={restart}
# A mistake in the settings.
RestartPreventExitStatus=2
# Only the peer gets SIGTERM, since it needs llama.cpp's process while it drains.
KillMode=mixed
TimeoutStopSec={stop}

[Install]
WantedBy=default.target
"""


def unit_for(job: Job) -> Unit:
    program, *arguments = job.command
    if re.search(r"""["'\\]""", program):
        raise InvalidRequest(
            f"systemd runs no program with a quote or backslash in its path, like {program}. "
            "Install peerd in another folder."
        )
    # A colon turns variables off. Doubling each $ would not do: the program's path is taken as it is.
    prefix = ":" if "$" in "".join(job.command) else ""
    body = _TEMPLATE.format(
        command=" ".join(map(_quoted, [prefix + program, *arguments])),
        variables="".join(f"Environment={_quoted('='.join(pair))}\n" for pair in job.variables.items()),
        name=job.name,
        restart=RESTART_SECONDS,
        stop=STOP_SECONDS,
    )
    start = [
        ["loginctl", "enable-linger"],  # or it would run only while its user is logged in
        ["systemctl", "--user", "enable", job.name],  # which reads the file again
        ["systemctl", "--user", "restart", job.name],
    ]
    file = platformdirs.user_config_path("systemd") / "user" / f"{job.name}.service"
    return Unit(file, body, "# {}", start, ["journalctl", "--follow", "--user-unit", job.name])


def _quoted(word: str) -> str:
    if re.fullmatch(r"[\w/.,:=+-]+", word, re.ASCII):
        return word
    return '"' + re.sub(r'["\\]', r"\\\g<0>", word).replace("%", "%%") + '"'
