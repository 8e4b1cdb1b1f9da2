"""The errors that users see when a model or a request cannot be served."""


class LoadError(ValueError):
    """A checkpoint or a setting is unusable. The message names the cause and the remedy; show it with no traceback."""


class RequestError(ValueError):
    """One request cannot be served as it is. The message is for its sender."""


class Inexpressible(LoadError):
    """A config is valid, but no family of ours computes it. The transformers back end is tried instead."""
