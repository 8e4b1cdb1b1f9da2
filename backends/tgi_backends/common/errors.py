"""The error that users see when a model cannot be served."""


class LoadError(ValueError):
    """A checkpoint or a setting is unusable. The message names the cause and the remedy; show it with no traceback."""
