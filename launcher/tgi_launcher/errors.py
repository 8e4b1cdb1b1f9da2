"""The ways in which a launch ends, or is set back."""


class LaunchError(Exception):
    """The server cannot start or go on. The message names the cause and the remedy; empty if a child has said so."""


class Fault(LaunchError):
    """A process or a link has failed, which a restart may cure."""

    def __init__(self, message: str = "", is_refusal: bool = False, cause: str = "") -> None:
        super().__init__(message)
        self.is_refusal = is_refusal  # it chose to exit, which before the first start means bad input
        self.cause = cause  # as a child has logged it


class Interrupted(Exception):
    """A signal asked the launcher to stop."""
