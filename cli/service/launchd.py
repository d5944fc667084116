"""A user's launchd agent."""

import os
import plistlib
from pathlib import Path

from peerd.cli.service.job import STOP_SECONDS, Job
from peerd.cli.service.unit import Unit


def unit_for(job: Job) -> Unit:
    label, library = f"local.{job.name}", Path.home() / "Library"
    file, log = library / "LaunchAgents" / f"{label}.plist", str(library / "Logs" / f"{job.name}.log")
    agent = {
        "Label": label,
        "ProgramArguments": job.command,
        "EnvironmentVariables": dict(job.variables),
        "RunAtLoad": True,
        "KeepAlive": {"SuccessfulExit": False},
        "ExitTimeOut": STOP_SECONDS,
        "ProcessType": "Interactive",  # others have their processor and disk throttled
        "StandardOutPath": os.devnull,  # the ready line holds the swarm's key
        "StandardErrorPath": log,
    }
    domain = f"gui/{os.getuid()}"
    unload = [["launchctl", "bootout", f"{domain}/{label}"]] if file.exists() else []
    start = [*unload, ["launchctl", "bootstrap", domain, str(file)]]
    return Unit(file, plistlib.dumps(agent).decode(), "<!-- {} -->", start, ["tail", "-F", log])
