"""Where a secret is."""

import re

from dts_stream.config.base import Section
from dts_stream.errors import DtsError

_SECRET_MANAGER = re.compile(
    r"projects/\w[\w.:-]*(/locations/[a-z0-9-]+)?/secrets/[\w-]+(/versions/[\w-]+)?", re.ASCII
)


class Secret(Section, frozen=True):
    """Where a worker finds a secret. The secret itself is never part of the config.

    A `file` may be on any of Beam's filesystems. `secret_manager` is a name in Google's.
    """

    env: str = ""
    file: str = ""
    secret_manager: str = ""

    def __post_init__(self) -> None:
        if [self.env, self.file, self.secret_manager].count("") != 2:
            raise DtsError(
                'give one of { env = "NAME" }, { file = "PATH" } or { secret_manager = "NAME" }'
            )
        if self.secret_manager and not _SECRET_MANAGER.fullmatch(self.secret_manager):
            raise DtsError("secret_manager must look like projects/PROJECT/secrets/NAME")

    def __str__(self) -> str:
        return f"${self.env}" if self.env else self.file or self.secret_manager

    @property
    def is_local(self) -> bool:
        """Whether each worker's own machine must have it."""
        return not self.secret_manager and "://" not in self.file


def check_no_pem(**files: str | Secret | None) -> None:
    for key, given in files.items():
        if isinstance(given, str) and "-----BEGIN" in given:
            raise DtsError(f'{key} must say where the PEM is, as a path or {{ env = "NAME" }}')
