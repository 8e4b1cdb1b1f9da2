"""The two ways in which a launch ends."""


class LaunchError(Exception):
    """The server cannot start or go on. The message names the cause and the remedy; empty if a child has said so."""


class Interrupted(Exception):
    """A signal asked the launcher to stop."""
