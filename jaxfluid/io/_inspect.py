"""What a file of weights holds: its format, and each entry's name, shape, dtype and size."""

import dataclasses
from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from jaxfluid._atomic import PathLike
from jaxfluid._buckets import BucketPath
from jaxfluid._files import Deferred
from jaxfluid.errors import FormatError, NotFoundError
from jaxfluid.export import Export, ExportedLayer, StoredState, describe_stored
from jaxfluid.io._load import PROGRAM_VERSION_KEY, Contents, named_leaves, read_contents
from jaxfluid.io._programs import VERSION
from jaxfluid.paddle.formats import bare_program
from jaxfluid.paddle.program import ProgramSummary, summarize
from jaxfluid.sparse import SelectedRows

_SHOWN = 20


@dataclasses.dataclass(frozen=True)
class Entry:
    """One leaf of an `Inspection`.

    Attributes:
        name: Its keys, joined by "/".
        shape: None for a plain Python value.
        dtype: For a plain Python value, the name of its type.
        bytes: The size of its array data.
        automatic_name: Paddle's name for it, such as `linear_0.w_0`, if the file records one.
        value: A short text, for a leaf that is not a dense array.
    """

    name: str
    shape: tuple[int, ...] | None
    dtype: str
    bytes: int
    automatic_name: str | None = None
    value: str | None = None


@dataclasses.dataclass(frozen=True)
class Inspection:
    """What `inspect` found.

    Attributes:
        format: The kind of file, in words.
        entries: Its leaves, in the stored order.
        total_bytes: The size of their array data.
        metadata: What a jaxfluid checkpoint was saved with, or `{}`.
        verified: Whether checksums were asked for, present and right.
        program: The inputs and outputs of the program that goes with the weights, if there is one,
            and for a program of Paddle's its ops.
    """

    format: str
    entries: list[Entry]
    total_bytes: int
    metadata: dict[str, Any]
    verified: bool
    program: ProgramSummary | None = None

    def __repr__(self) -> str:
        count = len(self.entries)
        facts = [self.format, f"{count} {'entry' if count == 1 else 'entries'}"]
        facts += [f"{self.total_bytes:,} bytes", *["verified"] * self.verified]
        lines = [f"Inspection({', '.join(facts)})"]
        for entry in self.entries[:_SHOWN]:
            kind = entry.dtype if entry.shape is None else f"{entry.dtype}{list(entry.shape)}"
            # A name comes from the file, so repr keeps it from steering the terminal.
            lines.append(f"  {entry.name!r}: {kind} {entry.value or ''}".rstrip())
        if count > _SHOWN:
            lines.append(f"  ... and {count - _SHOWN} more in .entries")
        return "\n".join(lines)


def inspect(
    path: PathLike, *, names: Collection[str] | None = None, verify: bool = False
) -> Inspection:
    """Lists anything that `jf.load` opens. Nested keys are joined by "/".

    It reads no array but those of a pickle, and starts no accelerator. It also lists a program
    of Paddle's whose weights are missing.

    Args:
        path: A file, a folder, or the prefix of a Paddle export.
        names: For a combined Paddle file with no program beside it, its variables' names.
        verify: Checks every checksum, where the format has them; damage is a `FormatError`.

    Example:
        >>> jf.save({"step": 7, "params": {"w": np.ones((2, 3), "float32")}}, "run")
        >>> jf.io.inspect("run", verify=True)
        Inspection(jaxfluid checkpoint, 2 entries, 24 bytes, verified)
          'step': int 7
          'params/w': float32[2, 3]
    """
    try:
        contents = read_contents(path, names, verify=verify)
    except (NotFoundError, FormatError):
        if verify or BucketPath.parse(path) or (bare := bare_program(path)) is None:
            raise
        contents = Contents("Paddle program, without its weights", {}, program=bare)
    entries = [
        _entry(name, leaf, contents.automatic_names.get(name))
        for name, leaf in named_leaves(contents.value, "/")
    ]
    total = sum(entry.bytes for entry in entries)
    verified = verify and contents.has_checksums
    program = _program(contents)
    return Inspection(contents.format, entries, total, contents.metadata, verified, program)


def _program(contents: Contents) -> ProgramSummary | None:
    """A program that this release cannot open is reported, so that its weights are still listed."""
    if contents.program:
        return summarize(contents.program)
    if (version := contents.metadata.get(PROGRAM_VERSION_KEY)) is None:
        return None
    if version != VERSION:
        return ProgramSummary({}, {}, {}, [f"program format {version}; this reads {VERSION}"])
    record = jax.tree.map(lambda x: x.read() if isinstance(x, Deferred) else x, contents.attachment)
    try:
        layer = ExportedLayer(stored=StoredState({}, {}), export=Export.open(record))
        rows = iter(describe_stored(layer))
    except Exception as error:  # JAX's parsers raise many kinds for another release's bytes
        return ProgramSummary({}, {}, {}, [f"JAX {jax.__version__} cannot open it: {error}"])
    feeds, fetches = (
        {name: next(rows)[1].removeprefix(f"{name}: ") for name in names}
        for names in (layer.feed_names, layer.fetch_names)
    )
    return ProgramSummary(feeds, fetches, {}, [])


def _entry(name: str, leaf: object, automatic_name: str | None) -> Entry:
    if isinstance(leaf, SelectedRows):
        size = leaf.rows.nbytes + leaf.values.nbytes
        rows = f"SelectedRows, {len(leaf.rows)} rows"
        return Entry(name, leaf.shape, str(leaf.values.dtype), size, automatic_name, rows)
    if isinstance(leaf, jax.Array | np.ndarray | np.generic | Deferred):
        return Entry(name, leaf.shape, str(leaf.dtype), leaf.nbytes, automatic_name)
    text = repr(leaf)
    return Entry(name, None, type(leaf).__name__, 0, value=text[:60] + "..." * (len(text) > 60))
