"""Has a command keep what it compiles, so that the next one starts sooner."""

import contextlib
import os
import sys
from pathlib import Path

_DEFAULTS = {
    "JAX_COMPILATION_CACHE_MAX_SIZE": str(2**30),
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.2",
}
_in_use: list[Path] = []


def use_compilation_cache() -> None:
    """Sets JAX's variables, which the command's workers inherit. The user's own settings win."""
    folder = os.environ.get("JAXFLUID_CACHE")
    if folder == "" or "JAX_COMPILATION_CACHE_DIR" in os.environ or "jax" in sys.modules:
        return
    import platformdirs  # `--help` need not wait for it

    with contextlib.suppress(OSError):  # A command works as well without.
        path = Path(folder or platformdirs.user_cache_dir("jaxfluid")).absolute() / "compiled"
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = path.stat()
        # The entries are machine code, so only a folder that nobody else can write to will do.
        is_private = os.name == "nt" or (status.st_uid == os.getuid() and not status.st_mode & 0o77)
        if is_private and os.access(path, os.W_OK):
            os.environ.update(_DEFAULTS | os.environ | {"JAX_COMPILATION_CACHE_DIR": str(path)})
            _in_use.append(path)


def mends_cache(warning: str) -> bool:
    """Empties our cache if `warning` is about it, since JAX never replaces a damaged entry."""
    if not _in_use or "persistent compilation cache entry" not in warning:
        return False
    with contextlib.suppress(OSError):
        for entry in [*_in_use[0].glob("*-cache"), *_in_use[0].glob("*-atime")]:
            entry.unlink(missing_ok=True)
        return True
    return False
