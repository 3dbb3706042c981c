"""The errors and the warning that jaxfluid raises.

Every refusal is a `JaxfluidError` and also the fitting built-in, so `except ValueError` works too.
A message names the file or key, the cause, and what to do.
"""

from typing import Any

__all__ = [
    "ArgumentError",
    "ArgumentTypeError",
    "CaptureError",
    "FormatError",
    "JaxfluidError",
    "JaxfluidWarning",
    "LoopBoundError",
    "NotFoundError",
    "StorageError",
    "TrainingError",
]


class JaxfluidError(Exception):
    """Base of every error that jaxfluid raises on purpose.

    Attributes:
        state: if a training step raised it, the `TrainState` to go on from; otherwise None.
    """

    state: Any = None


class ArgumentError(JaxfluidError, ValueError):
    """An argument or a config key has a value that cannot be used."""


class ArgumentTypeError(JaxfluidError, TypeError):
    """An argument is the wrong kind of thing."""


class CaptureError(JaxfluidError, TypeError):
    """Python code cannot be turned into a compiled program; the message cites its line."""


class LoopBoundError(JaxfluidError, RuntimeError):
    """A data-dependent loop was still running after `max_loop_steps` steps."""


class FormatError(JaxfluidError, ValueError):
    """A file is damaged, inconsistent, or not in the expected format."""


class NotFoundError(JaxfluidError, FileNotFoundError):
    """A file or folder does not exist."""


class StorageError(JaxfluidError, OSError):
    """A read or write failed, or was refused because it would destroy something."""


class TrainingError(JaxfluidError, RuntimeError):
    """A training run cannot go on."""


class JaxfluidWarning(UserWarning):
    """The result is correct, but probably slower than, or not what, the caller intended."""
