"""What a service manager has to run, whichever it is."""

import hashlib
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from peerd.daemon.settings.peer_settings import default_state_dir
from peerd.protocol import limits
from peerd.protocol.errors import InvalidRequest

STOP_SECONDS = int(2 * limits.STOP_SECONDS)  # a drain, and then the stop that follows it
RESTART_SECONDS = 5

# A service gets none of the shell's variables. peerd's own stay out: the state folder remembers them, and
# here they would overrule later starts.
_PATH_VARIABLES = re.compile(
    r"XDG_(CACHE|CONFIG)_HOME|HF_(HOME|HUB_CACHE|XET_CACHE|TOKEN_PATH)|OLLAMA_MODELS|SSL_CERT_FILE"
)
_OTHER_VARIABLES = re.compile(
    r"(HF|GGML|HSA|VK)_\w+|(CUDA|HIP|ROCR)_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|LD_LIBRARY_PATH"
    r"|SSL_CERT_DIR|(?i:(https?|all|no)_proxy)",
    re.ASCII,
)


@dataclass(frozen=True)
class Job:
    name: str
    command: tuple[str, ...]
    variables: Mapping[str, str]

    def __post_init__(self) -> None:
        texts = {repr(word): word for word in self.command} | dict(self.variables)
        for label, text in texts.items():
            if re.search(r"[\x00-\x1f\x7f\ud800-\udfff]", text):
                raise InvalidRequest(
                    f"{label} has a control character or is not UTF-8; a unit cannot hold it"
                )

    @classmethod
    def of(cls, folder: Path, environment: Mapping[str, str]) -> "Job":
        """`folder` is absolute. The interpreter is named, since only it is sure to have this peerd."""
        command = (sys.executable, "-P", "-m", "peerd.cli.peerd", "--state-dir", str(folder))
        variables = {
            name: os.path.abspath(os.path.expanduser(value))
            for name, value in environment.items()
            if value and _PATH_VARIABLES.fullmatch(name)
        }
        others = {name: value for name, value in environment.items() if _OTHER_VARIABLES.fullmatch(name)}
        return cls(_name_for(folder), command, dict(sorted((others | variables).items())))

    @property
    def secrets(self) -> list[str]:
        """The variables that hold a key, or an address with a password."""
        return [
            name
            for name, value in self.variables.items()
            if name.endswith("_TOKEN") or (name.upper().endswith(("_PROXY", "_ENDPOINT")) and "@" in value)
        ]

    def without_secrets(self) -> "Job":
        kept = {name: value for name, value in self.variables.items() if name not in self.secrets}
        return Job(self.name, self.command, kept)


def _name_for(folder: Path) -> str:
    if (real := folder.resolve()) == default_state_dir().resolve():
        return "peerd"
    readable = re.sub(r"[^A-Za-z0-9]+", "_", real.name)[:32]
    return f"peerd-{readable}-{hashlib.sha256(os.fsencode(real)).hexdigest()[:6]}"
