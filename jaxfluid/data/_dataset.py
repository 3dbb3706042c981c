"""`Dataset`: samples streamed from text files, checked once and then read in any order.

The first use cuts the files into blocks, checks each, and keeps an index of them. A pass reads
blocks by that index into a shuffle buffer, and parses its lines on a thread. A block is a fixed
number of rows rather than of bytes, so line endings, blank lines and padding cannot change which
rows are shuffled together. Saved positions refer to that order, so it must stay as it is.
"""

import codecs
import contextlib
import io
import os
import re
from array import array
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate, chain, islice, pairwise, repeat
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeVar

import jax
import numpy as np
import xxhash

from jaxfluid import _pytrees
from jaxfluid._atomic import PathLike
from jaxfluid._checks import whole_number
from jaxfluid._files import bytes_of, reading
from jaxfluid._pytrees import PyTree
from jaxfluid.data._digests import combined, narrowed, tree_digest
from jaxfluid.data._fields import Fields
from jaxfluid.errors import ArgumentTypeError, FormatError, NotFoundError

_T = TypeVar("_T")
_R = TypeVar("_R")

_BLOCK_ROWS = 256
_PARSE_ROWS = 1024  # parsed in one go: enough to hide the cost of a call, whatever the batch size
_BLANK = b" \t\r\n,;"  # with the separators that make up a spreadsheet's empty row
_WORD = re.compile(r"[^\W\deE]")  # a letter that no number holds


class _Block(NamedTuple):
    """Where a block lies, and a digest that shows whether it has changed since."""

    file: int
    offset: int
    size: int
    rows: int
    digest: int


_INDEX = np.dtype([(name, np.int64) for name in _Block._fields])


class _Rows(NamedTuple):
    """Non-blank lines of one file, with their line numbers. `top`: none precedes them."""

    path: Path
    lines: Sequence[bytes]
    numbers: Sequence[int]
    top: bool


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
        >>> from pathlib import Path
        >>> from jaxfluid.trainer import Dataset, Field, Fields
        >>> _ = Path("train.txt").write_text("0.5 1\\t3\\n0 -1\\t7\\n2 2\\t4\\n")
        >>> dataset = Dataset("train.txt", Fields(Field("x", 2), Field("y", dtype="int32")))
        >>> [(x.shape, y.tolist()) for x, y in dataset.batches(2)]
        [((2, 2), [3, 7]), ((1, 2), [4])]
    """

    def __init__(
        self,
        paths: PathLike | Sequence[PathLike],
        parser: Fields | Callable[[str], PyTree],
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
        self._index = np.empty(0, _INDEX)  # the blocks, from the first use on
        self._stamps: list[tuple[Path, int, int]] = []
        self._digests = "", ""  # of the samples, and of the lines

    def __repr__(self) -> str:
        # It reads nothing, so the counts appear only after the first use.
        paths = [repr(str(path)) for path in self.paths]
        paths[3:] = [f"and {len(paths) - 3} more"] if paths[3:] else []
        parser = getattr(self.parser, "__name__", None) or repr(self.parser)
        counts = f", samples={len(self)}, files={len(self._files)}" if self._index.size else ""
        return f"Dataset([{', '.join(paths)}], {parser}{', header=True' * self.header}{counts})"

    def __len__(self) -> int:
        return self.scan()

    def scan(self) -> int:
        """Checks every line, unless that has been done, and returns the number of samples."""
        if not self._index.size:
            self._files = list(list_files(self.paths))
            self._stamps = _stamps(self._files)
            self._index = self._build_index()
        return int(self._index["rows"].sum())

    def batches(
        self,
        batch_size: int,
        *,
        seed: int | None = None,
        epoch: int = 0,
        start: int = 0,
        share: Callable[[int], slice] | None = None,
    ) -> Generator[PyTree, None, None]:
        """One pass over the data, prepared on a thread.

        Args:
            batch_size: Samples per batch.
            seed: None keeps the order of the files. Otherwise `seed` and `epoch` fix the shuffle.
            epoch: Which pass this is.
            start: Batches to leave out at the beginning. They are not read.
            share: From a batch's size to the rows of it to keep. The others are not parsed.

        Returns:
            Batches with a sample's structure, of NumPy arrays `[batch_size, ...]`. The last may
            be short.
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
    ) -> Generator[PyTree, None, None]:
        size = max(1, _PARSE_ROWS // batch_size) * batch_size

        def parse_next(lines: Iterator[bytes]) -> tuple[PyTree, list[int]] | None:
            if not (chunk := list(islice(lines, size))):
                return None
            whole = (chunk[i : i + batch_size] for i in range(0, len(chunk), batch_size))
            kept = [batch[share(len(batch))] for batch in whole]
            # Batches with no rows still need their shapes, which one line gives.
            parsed = self._parse(list(chain.from_iterable(kept)) or chunk[:1])
            return parsed, [0, *accumulate(map(len, kept))]

        with contextlib.closing(map_ahead(parse_next, repeat(lines), threads=1, depth=3)) as ahead:
            for chunk, edges in iter(ahead.__next__, None):
                columns, structure = _pytrees.flatten(chunk)
                for low, high in pairwise(edges):
                    yield structure.unflatten([c[low:high] for c in columns])

    def _buffers(self, entropy: list[int] | None, skip: int) -> Iterator[list[bytes]]:
        """The lines of one pass. Each buffer has its own seed, so a pass can start at any."""
        rows = self._index["rows"]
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
        block = _Block(*self._index[number].item())
        return _read_block(self._files[block.file], block)

    def _parse(self, lines: Sequence[bytes]) -> PyTree:
        if isinstance(self.parser, Fields):
            return self.parser.parse(lines)
        samples = [self.parser(line.decode().rstrip(" \r\n")) for line in lines]
        batch = _pytrees.tree_map(_stack, *samples, is_leaf=lambda x: x is None or type(x) is list)
        if not _pytrees.leaves(batch):
            raise FormatError("the parser returned nothing. It must return numbers or arrays.")
        return batch

    def _digest(self) -> str:
        """Of the samples in order, whatever the files' names, line endings and spacing."""
        self.scan()
        if _stamps(self._files) != self._stamps:
            again = Dataset(self._files, self.parser, header=self.header)
            again.scan()
            if not np.array_equal(again._index, self._index):
                raise _changed(", ".join(map(str, self.paths)))
        if isinstance(self.parser, Fields):
            return self._digests[0]
        # The samples of a parser that draws random numbers say nothing about the data.
        once, twice = (tree_digest(self._parse(self._read(0))) for _ in range(2))
        return self._digests[once != twice]

    def _build_index(self) -> np.ndarray:
        pieces = chain.from_iterable(
            _cut(path, i, self.header) for i, path in enumerate(self._files)
        )
        first = next(pieces, None)
        if first is None:
            raise FormatError(
                f"No data in {', '.join(map(str, self.paths)) or 'an empty list of paths'}: "
                f"there are no lines, {'headers, ' * self.header}blank lines and hidden files "
                "aside. Check the path."
            )
        expected = self._line_type(first[1], 0)

        def check(piece: tuple[_Block, _Rows]) -> tuple[_Block, _Rows, PyTree]:
            return *piece, self._check(piece[1], expected, first[1])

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
        return np.frombuffer(index, _INDEX)

    def _check(self, rows: _Rows, expected: str, first: _Rows) -> PyTree:
        """The samples of `rows`."""
        try:
            if _sample_type(batch := self._parse(rows.lines)) == expected:
                return batch
            failure = None
        except Exception as error:
            failure = error
        # Something in the block is wrong. Only now is it worth going line by line.
        for i, number in enumerate(rows.numbers):
            found = self._line_type(rows, i)
            if found != expected:
                origin = f"{first.path}, line {first.numbers[0]}"
                raise FormatError(
                    f"{rows.path}, line {number}: the sample is {found}, but that of {origin} is "
                    f"{expected}. Give every line the same fields, of the same sizes and types."
                    + (_header_advice(rows, i) or _header_advice(first, 0))
                )
        raise FormatError(
            f"{rows.path}, lines {rows.numbers[0]} to {rows.numbers[-1]}: the parser gave "
            "different answers for the same lines. It must depend on the line alone."
        ) from failure

    def _line_type(self, rows: _Rows, i: int) -> str:
        try:
            return _sample_type(self._parse(rows.lines[i : i + 1]))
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


def _header_advice(rows: _Rows, i: int) -> str:
    """A sentence to add where row `i` opens its file and holds words."""
    if i or not rows.top or not _WORD.search(rows.lines[0].decode(errors="replace")):
        return ""
    return f" If line {rows.numbers[0]} is a header, remove it or use Dataset(..., header=True)."


def _stack(*values: PyTree) -> np.ndarray:
    column = np.asarray(values)
    if column.dtype.kind not in "biuf":
        raise FormatError(
            f"the parser returned {values[0]!r:.60}. It must return numbers or arrays of numbers."
        )
    if not np.isfinite(column).all():
        raise FormatError("the sample holds NaN or infinity. Correct or remove the line.")
    return column


def _sample_type(batch: PyTree) -> str:
    """Types and shapes of one sample, such as "(float32[128], int32[])"."""
    shapes = _pytrees.tree_map(lambda column: f"{column.dtype}{list(column.shape[1:])}", batch)
    return str(shapes).replace("'", "")


def list_files(paths: Iterable[Path]) -> Iterator[Path]:
    """Files as given, and the visible files under each folder, in name order."""
    for path in paths:
        with reading(path):
            if path.is_dir():
                yield from list_files(sorted(p for p in path.iterdir() if p.name[0] != "."))
            elif path.is_file():
                yield path
            elif path.exists():
                raise FormatError(
                    f"{path} is a pipe or a device, which cannot be read twice. "
                    "Write the data to a file first."
                )
            else:
                raise NotFoundError(f"No data at {path}: it does not exist. Check the path.")


def _cut(path: Path, index: int, header: bool) -> Iterator[tuple[_Block, _Rows]]:
    """Reads file number `index` once, from start to end. `header` skips its first row."""
    with reading(path), path.open("rb", buffering=1 << 20) as file:
        _skip_bom(path, file)
        filled = (row for row in enumerate(file, 1) if row[1].lstrip(_BLANK))
        if header:
            next(filled, None)
        start, top = file.tell(), not header
        while rows := list(islice(filled, _BLOCK_ROWS)):
            numbers, lines = zip(*rows, strict=True)
            block = _Block(index, start, file.tell() - start, len(lines), _lines_digest(lines))
            yield block, _Rows(path, lines, numbers, top)
            start, top = file.tell(), False


def _read_block(path: Path, block: _Block) -> list[bytes]:
    """The lines that `_cut` found in this block."""
    with reading(path), path.open("rb", buffering=0) as file:
        file.seek(block.offset)
        # BytesIO finds line ends several times faster than bytes.split.
        lines = [line for line in io.BytesIO(file.read(block.size)) if line.lstrip(_BLANK)]
    if len(lines) != block.rows or _lines_digest(lines) != block.digest:
        raise _changed(str(path))
    return lines


def _changed(data: str) -> FormatError:
    return FormatError(
        f"{data} has changed since it was checked. "
        "Leave data files alone while they are in use, and make a new Dataset."
    )


def _stamps(files: Iterable[Path]) -> list[tuple[Path, int, int]]:
    """Each file's size and the time of its last change, which any write alters."""
    found = []
    for path in files:
        with reading(path):
            status = path.stat()
        found.append((path, status.st_size, status.st_ctime_ns))
    return found


def _lines_digest(lines: Sequence[bytes]) -> int:
    return xxhash.xxh3_64_intdigest(b"".join(lines)) >> 1  # fits the index's int64


def _skip_bom(path: Path, file: BinaryIO) -> None:
    head = file.read(1024)
    if b"\0" in head:
        raise FormatError(
            f"{path} is not UTF-8 text: it looks binary, compressed or UTF-16. "
            "Save it as plain UTF-8, or move it out of the data folder."
        )
    if b"\r" in head.rstrip(b"\r") and b"\n" not in head:
        raise FormatError(
            f"{path} ends its lines with a bare carriage return. Save it with LF or CRLF endings."
        )
    file.seek(len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0)


def map_ahead(
    function: Callable[[_T], _R], items: Iterable[_T], *, threads: int, depth: int
) -> Generator[_R, None, None]:
    """Like `map`, with up to `depth` results under way. Closing it stops the threads."""
    pool = ThreadPoolExecutor(threads, thread_name_prefix="jaxfluid-data")
    pending: deque[Future[_R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
