"""Turns a YAML file and `--set` overrides into nested dicts and lists of text."""

import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from jaxfluid.errors import ArgumentError, FormatError, JaxfluidWarning, NotFoundError, StorageError

Document = dict[str, object]

_KEPT_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")

# Values, their text and their depth count as if every alias were written out.
_MOST_BYTES, _MOST_VALUES, _MOST_DEPTH, LONGEST_TEXT = 2**18, 10_000, 32, 4096

_BAD_TAG = (ValueError, LookupError, AttributeError, OverflowError)  # from PyYAML's constructors


class _LimitError(yaml.MarkedYAMLError):
    """Valid YAML that is past a limit."""


class _Extent(NamedTuple):
    values: int
    characters: int
    depth: int


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text, for the schema to convert.

    YAML's own guesses would make a folder `010` the number 8 and a runner `no` the value False.
    """

    yaml_implicit_resolvers = {  # noqa: RUF012 (PyYAML's own class-level table)
        first: [(tag, pattern) for tag, pattern in resolvers if tag in _KEPT_TAGS]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, stream: bytes | str, name: str) -> None:
        super().__init__(stream)
        self.name = name
        self._values = self._characters = self._depth = self._deepest = 0
        self._extents: dict[yaml.Node, _Extent] = {}  # of the nodes that are complete

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event: Any = self.peek_event()
        if isinstance(event, yaml.AliasEvent):
            node = super().compose_node(parent, index)
            if node not in self._extents:
                mark: Any = event.start_mark
                raise _LimitError(None, None, "an alias is inside its own anchor", mark)
            self._count(self._extents[node], event.start_mark)
            return node
        values, characters, deepest = self._values, self._characters, self._deepest
        length = len(event.value) if isinstance(event, yaml.ScalarEvent) else 0
        if length > LONGEST_TEXT:
            problem = f"a value is longer than {LONGEST_TEXT:,} characters"
            raise _LimitError(None, None, problem, event.start_mark)
        self._deepest = 0
        self._count(_Extent(1, length, 1), event.start_mark)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        self._extents[node] = _Extent(
            self._values - values, self._characters - characters, self._deepest - self._depth
        )
        self._deepest = max(self._deepest, deepest)
        return node

    def _count(self, extent: _Extent, mark: Any) -> None:
        self._values += extent.values
        self._characters += extent.characters
        self._deepest = max(self._deepest, self._depth + extent.depth)
        for count, most, what in (
            (self._values, _MOST_VALUES, "keys and values"),
            (self._characters, _MOST_BYTES, "characters"),
            (self._deepest, _MOST_DEPTH, "levels of nesting"),
        ):
            if count > most:
                problem = f"with any aliases written out, there are more than {most:,} {what}"
                raise _LimitError(None, None, problem, mark)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    warnings.warn(
                        f"{self.name}, line {key.start_mark.line + 1}: {key.value} is set twice "
                        "in one section, and the last value is used. Remove one of them.",
                        JaxfluidWarning,
                        stacklevel=2,
                    )
                seen.add(key.value)
        return node


def read_yaml(path: Path) -> Document:
    """The file's top-level mapping."""
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except FileNotFoundError:
        raise NotFoundError(f"The config {path} does not exist. Check the path.") from None
    except OSError as error:
        raise StorageError(
            f"Cannot read the config {path}: {error.strerror}. Give the path of a YAML file."
        ) from error
    if len(data) > _MOST_BYTES:
        raise FormatError(
            f"{path} is larger than {_MOST_BYTES // 1024} KiB, the limit for a config. "
            "Check that it is the right file."
        )
    try:
        document = _TextLoader(data, str(path)).get_single_data()  # UTF-8, or UTF-16 after a BOM
    except yaml.reader.ReaderError as error:
        # "unicode" stands for a control character, whose position does not count bytes.
        number = data.count(b"\n", 0, error.position) + 1
        line = "" if error.encoding == "unicode" else f", line {number},"
        raise FormatError(f"{path}{line} is not YAML text. Save the config as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        if isinstance(error, _LimitError):
            raise FormatError(
                f"{path}{line}: {error.problem}, which no config needs. Simplify it."
            ) from None
        raise FormatError(
            f"{path}{line}: this is not valid YAML ({error.problem}). Use plain spaces, not "
            "tabs or non-breaking ones, and put quotes around a value that starts with {workspace}."
        ) from None
    except _BAD_TAG:
        raise FormatError(
            f"{path} has a value that does not fit its !!tag. Remove the tag."
        ) from None
    if not isinstance(document, dict):
        raise FormatError(f"{path} holds no keys. A config is YAML of the form `key: value`.")
    return document


def with_override(document: Document, override: str) -> Document:
    """A copy of `document` with one `dotted.key=value` set.

    A list's entry is chosen by its name or index: `runner.fit.epochs`, `runner.0.epochs` and
    `runner[0].epochs` all work.
    """
    if len(override) > LONGEST_TEXT:
        raise ArgumentError(
            f"--set {override:.40}... is longer than {LONGEST_TEXT:,} characters. Shorten it."
        )
    key, equals, text = (part.strip() for part in override.partition("="))
    if not equals or not key:
        raise ArgumentError(f"--set {override}: expected key=value, such as train.epochs=2.")
    value: object = text
    # Anything but a list is text as typed: to YAML, `{workspace}/data` would be a broken mapping.
    if text.startswith(("[", "'", '"')) or text in ("null", "~"):
        try:
            value = _TextLoader(text, f"--set {key}").get_single_data()
        except _LimitError as error:
            raise ArgumentError(f"--set {key}: {error.problem}. Simplify the value.") from None
        except (yaml.YAMLError, *_BAD_TAG):
            raise ArgumentError(
                f"--set {override}: cannot read the value. Write a list as [1, 2, 3]."
            ) from None
    parts = re.sub(r"\[([^\]]*)\]", r".\1", key).split(".")
    if len(parts) > _MOST_DEPTH:
        raise ArgumentError(
            f"--set {key:.40}... has more than {_MOST_DEPTH} levels. Check the key."
        )
    return _replace(document, parts, 0, value)


def _replace(node: object, parts: list[str], depth: int, value: object) -> Any:
    # Copies on the way down, since YAML anchors can make one section appear in several places.
    if depth == len(parts):
        return value
    part, key, above = parts[depth], ".".join(parts), ".".join(parts[:depth])
    if node is None or isinstance(node, dict):
        node = node or {}
        return {**node, part: _replace(node.get(part), parts, depth + 1, value)}
    if not isinstance(node, list):
        raise ArgumentError(f"--set {key}: {above} is a single value, so it has no key {part!r}.")
    names = [entry_name(entry, index) for index, entry in enumerate(node)]
    if part in names:
        at = names.index(part)
    elif part.isdecimal() and int(part) < len(node):
        at = int(part)
    else:
        raise ArgumentError(
            f"--set {key}: {above} has no entry {part!r}. "
            f"Choose one by name or index: {', '.join(names) or 'it is empty'}."
        )
    return [*node[:at], _replace(node[at], parts, depth + 1, value), *node[at + 1 :]]


def entry_name(entry: object, index: int) -> str:
    """What a list's entry is called in a dotted key."""
    name = entry.get("name") if isinstance(entry, dict) else None
    return name if isinstance(name, str) and name else str(index)
