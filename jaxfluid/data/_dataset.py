"""Samples streamed from text files."""

import contextlib
import os
import re
from array import array
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from itertools import accumulate, chain, islice, pairwise
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xxhash

from jaxfluid import _pytrees
from jaxfluid._atomic import PathLike
from jaxfluid._checks import whole_number
from jaxfluid._files import bytes_of
from jaxfluid.data import _blocks
from jaxfluid.data._blocks import Block, Rows
from jaxfluid.data._digests import combined, narrowed, tree_digest
from jaxfluid.data._fields import Fields
from jaxfluid.data._threads import map_ahead, prefetch
from jaxfluid.errors import ArgumentTypeError, FormatError

# Rows parsed in one go: enough to hide the cost of a call, whatever the batch size.
_PARSE_ROWS = 1024
_WORD = re.compile(r"[^\W\deE]")  # a letter that no number holds


class Dataset:
    """Samples in text files, one per line, read as they are needed.

    The first use checks every line, so that bad input is reported, with its file and line, before
    any work is done. After that, memory holds one shuffle buffer and 40 bytes per 256 samples.

    Args:
        paths: A file or a folder, or a list of them. Folders are read with their subfolders, in
            name order, without hidden files.
        parser: A `Fields`, or a function from one line of text to a sample: an array or a number,
            or a tuple or dict of them, with the same shapes for every line.
        header: Whether to skip each file's first line that is not blank.
        shuffle_buffer: How many samples are shuffled together. They are drawn from all over the
            data, in runs of 256.

    Example:
        dataset = Dataset("data/train", Fields(Field("x", 128), Field("y", dtype="int32")))
        for x, y in dataset.batches(256):
            ...
    """

    def __init__(
        self,
        paths: PathLike | Sequence[PathLike],
        parser: Fields | Callable[[str], Any],
        *,
        header: bool = False,
        shuffle_buffer: int = 16384,
    ) -> None:
        if not isinstance(parser, Fields) and not callable(parser):
            raise ArgumentTypeError(
                f"parser is {parser!r}. Pass Fields(...), or a function that takes one line."
            )
        if not isinstance(header, bool):
            raise ArgumentTypeError(
                f"header is {header!r}. Pass True to skip each file's first line, or False."
            )
        given = [paths] if isinstance(paths, str | os.PathLike) else paths
        self.paths = tuple(Path(path).expanduser() for path in given)
        self.parser = parser
        self.header = header
        self.shuffle_buffer = whole_number("shuffle_buffer", shuffle_buffer)
        self._files: list[Path] = []
        self._index: np.ndarray | None = None  # one `Block` per row
        self._stamps: list[tuple[Path, int, int]] = []
        self._digests = "", ""  # of the samples, and of the lines

    def __repr__(self) -> str:
        # It reads nothing, so the counts appear only after the first use.
        paths = [repr(str(path)) for path in self.paths]
        paths[3:] = [f"and {len(paths) - 3} more"] if paths[3:] else []
        parser = getattr(self.parser, "__name__", None) or repr(self.parser)
        counts = "" if self._index is None else f", samples={len(self)}, files={len(self._files)}"
        return f"Dataset([{', '.join(paths)}], {parser}{', header=True' * self.header}{counts})"

    def __len__(self) -> int:
        return int(self._rows_per_block().sum())

    def scan(self) -> int:
        """Checks every line, unless that has been done, and returns the number of samples."""
        return len(self)

    def batches(
        self,
        batch_size: int,
        *,
        seed: int | None = None,
        epoch: int = 0,
        start: int = 0,
        share: Callable[[int], slice] | None = None,
    ) -> Generator[Any, None, None]:
        """One pass over the data, prepared on a thread.

        A batch is a sample's structure of NumPy arrays `[batch_size, ...]`. The last may be short.

        Args:
            batch_size: Samples per batch.
            seed: None keeps the order of the files. Otherwise `seed` and `epoch` fix the shuffle.
            epoch: Which pass this is.
            start: Batches to leave out at the beginning. They are not read.
            share: From a batch's size to the rows of it to keep. The others are not parsed.
        """
        batch_size = whole_number("batch_size", batch_size)
        skip = whole_number("start", start, 0) * batch_size
        entropy = None
        if seed is not None:
            entropy = [whole_number("seed", seed, 0), whole_number("epoch", epoch, 0)]
        self.scan()
        lines = chain.from_iterable(self._buffers(entropy, skip))
        return self._batches(lines, batch_size, share or slice)

    def _batches(
        self, lines: Iterator[bytes], batch_size: int, share: Callable[[int], slice]
    ) -> Generator[Any, None, None]:
        def parse(chunk: list[bytes]) -> tuple[Any, list[int]]:
            whole = (chunk[i : i + batch_size] for i in range(0, len(chunk), batch_size))
            kept = [batch[share(len(batch))] for batch in whole]
            # Batches with no rows still need their shapes, which one line gives.
            parsed = self._parse(list(chain.from_iterable(kept)) or chunk[:1])
            return parsed, [0, *accumulate(map(len, kept))]

        size = max(1, _PARSE_ROWS // batch_size) * batch_size
        chunks = iter(lambda: list(islice(lines, size)), [])
        with contextlib.closing(prefetch(map(parse, chunks), depth=3)) as parsed:
            for chunk, edges in parsed:
                columns, structure = _pytrees.flatten(chunk)
                for low, high in pairwise(edges):
                    yield structure.unflatten([c[low:high] for c in columns])

    def _buffers(self, entropy: list[int] | None, skip: int) -> Iterator[list[bytes]]:
        """The lines of one pass. Each buffer has its own seed, so a pass can start at any."""
        rows = self._rows_per_block()
        order, size = np.arange(len(rows)), _PARSE_ROWS
        if entropy is not None:
            order = np.random.default_rng([*entropy, 0]).permutation(order)
            size = self.shuffle_buffer
        starts = np.cumsum(rows[order]) - rows[order]
        edges = np.flatnonzero(np.diff(starts // size)) + 1
        for number, blocks in enumerate(np.split(order, edges), 1):
            count = int(rows[blocks].sum())
            if skip < count:
                lines = [line for block in blocks for line in self._read(block)]
                if entropy is not None:
                    shuffled = np.random.default_rng([*entropy, number]).permutation(count)
                    lines = [lines[i] for i in shuffled.tolist()]
                yield lines[skip:]
                del lines
            skip = max(0, skip - count)

    def _read(self, number: int) -> list[bytes]:
        block = Block(*self._scanned()[number].tolist())
        return _blocks.read(self._files[block.file], block)

    def _parse(self, lines: Sequence[bytes]) -> Any:
        if isinstance(self.parser, Fields):
            return self.parser.parse(lines)
        samples = [self.parser(line.decode().rstrip(" \r\n")) for line in lines]
        batch = _pytrees.tree_map(_stack, *samples, is_leaf=lambda x: x is None or type(x) is list)
        if not _pytrees.leaves(batch):
            raise FormatError("the parser returned nothing. It must return numbers or arrays.")
        return batch

    def _rows_per_block(self) -> np.ndarray:
        return self._scanned()[:, Block._fields.index("rows")]

    def _scanned(self) -> np.ndarray:
        if self._index is None:
            self._files = list(_blocks.list_files(self.paths))
            self._stamps = _blocks.stamps(self._files)
            self._index = self._build_index()
        return self._index

    def _digest(self) -> str:
        """Of the samples in order, whatever the files' names, line endings and spacing."""
        self.scan()
        if _blocks.stamps(self._files) != self._stamps:
            again = Dataset(self._files, self.parser, header=self.header)
            if not np.array_equal(again._scanned(), self._scanned()):
                raise _blocks.changed(", ".join(map(str, self.paths)))
        if isinstance(self.parser, Fields):
            return self._digests[0]
        # The samples of a parser that draws random numbers say nothing about the data.
        once, twice = (tree_digest(self._parse(self._read(0))) for _ in range(2))
        return self._digests[once != twice]

    def _build_index(self) -> np.ndarray:
        pieces = chain.from_iterable(
            _blocks.cut(path, i, self.header) for i, path in enumerate(self._files)
        )
        first = next(pieces, None)
        if first is None:
            raise FormatError(
                f"No data in {', '.join(map(str, self.paths)) or 'an empty list of paths'}: "
                f"there are no lines, {'headers, ' * self.header}blank lines and hidden files "
                "aside. Check the path."
            )
        layout = self._line_layout(first[1], 0)

        def check(piece: tuple[Block, Rows]) -> tuple[Block, Rows, Any]:
            return *piece, self._check(piece[1], layout, first[1])

        # A user's function holds the interpreter lock, and may not be safe on several threads.
        threads = min(os.cpu_count() or 1, 8) if isinstance(self.parser, Fields) else 1
        checked = map_ahead(check, chain([first], pieces), threads=threads, depth=4 * threads)
        index, lines = array("q"), xxhash.xxh3_64()
        columns: dict[str, xxhash.xxh3_64] = defaultdict(xxhash.xxh3_64)
        for block, rows, batch in checked:
            index.extend(block)
            for path, column in _pytrees.leaves_with_path(batch):
                columns[jax.tree_util.keystr(path)].update(bytes_of(narrowed(column)))
            if not isinstance(self.parser, Fields):
                lines.update(b"".join(line.rstrip(b" \r\n") + b"\n" for line in rows.lines))
        samples = combined(sorted((path, hasher.hexdigest()) for path, hasher in columns.items()))
        self._digests = samples, lines.hexdigest()
        return np.frombuffer(index, np.int64).reshape(-1, len(Block._fields))

    def _check(self, rows: Rows, layout: str, first: Rows) -> Any:
        """The samples of `rows`."""
        try:
            if _layout(batch := self._parse(rows.lines)) == layout:
                return batch
            failure = None
        except Exception as error:
            failure = error
        # Something in the block is wrong. Only now is it worth going line by line.
        for i, number in enumerate(rows.numbers):
            found = self._line_layout(rows, i)
            if found != layout:
                origin = f"{first.path}, line {first.numbers[0]}"
                raise FormatError(
                    f"{rows.path}, line {number}: the sample is {found}, but that of {origin} is "
                    f"{layout}. Give every line the same fields, of the same sizes and types."
                    + (_header_advice(rows, i) or _header_advice(first, 0))
                )
        raise FormatError(
            f"{rows.path}, lines {rows.numbers[0]} to {rows.numbers[-1]}: the parser gave "
            "different answers for the same lines. It must depend on the line alone."
        ) from failure

    def _line_layout(self, rows: Rows, i: int) -> str:
        try:
            return _layout(self._parse(rows.lines[i : i + 1]))
        except FormatError as error:
            raise FormatError(
                f"{rows.path}, line {rows.numbers[i]}: {error}{_header_advice(rows, i)}"
            ) from None
        except Exception as error:
            raise FormatError(
                f"{rows.path}, line {rows.numbers[i]}: the parser raised "
                f"{type(error).__name__}: {error}. Correct the line or the parser."
                + _header_advice(rows, i)
            ) from error


def _header_advice(rows: Rows, i: int) -> str:
    """A sentence to add where row `i` opens its file and holds words."""
    if i or not rows.top or not _WORD.search(rows.lines[0].decode(errors="replace")):
        return ""
    return f" If line {rows.numbers[0]} is a header, remove it or use Dataset(..., header=True)."


def _stack(*values: Any) -> np.ndarray:
    column = np.asarray(values)
    if column.dtype.kind not in "biuf":
        raise FormatError(
            f"the parser returned {values[0]!r:.60}. It must return numbers or arrays of numbers."
        )
    if not np.isfinite(column).all():
        raise FormatError("the sample holds NaN or infinity. Correct or remove the line.")
    return column


def _layout(batch: Any) -> str:
    """Types and shapes of one sample, such as "(float32[128], int32[])"."""
    shapes = _pytrees.tree_map(lambda column: f"{column.dtype}{list(column.shape[1:])}", batch)
    return str(shapes).replace("'", "")
