"""The errors that end a launch, or cause a restart."""

from tgi_backends.common.errors import LoadError


class LaunchError(LoadError):
    """The server cannot start or go on. The message names the cause and the remedy."""


class Fault(LaunchError):
    """A child process, or the link to another node, has failed. A restart may cure it."""

    def __init__(self, message: str, is_refusal: bool = False) -> None:
        super().__init__(message)
        self.is_refusal = is_refusal  # it exited with an error, which at the first start means bad input


class Interrupted(Exception):
    """A signal asked the launcher to stop."""
