"""Turns a YAML file and `--set` overrides into nested dicts and lists of text."""

import re
import warnings
from pathlib import Path
from typing import Any

import yaml

from jaxfluid.errors import ArgumentError, FormatError, JaxfluidWarning, NotFoundError, StorageError

_KEPT_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text, for the schema to convert.

    YAML's own guesses would make a folder `010` the number 8 and a runner `no` the value False.
    """

    yaml_implicit_resolvers = {  # noqa: RUF012 (PyYAML's own class-level table)
        first: [(tag, pattern) for tag, pattern in resolvers if tag in _KEPT_TAGS]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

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


def read_yaml(path: Path) -> dict[str, Any]:
    """The file's top-level mapping."""
    try:
        with path.open("rb") as file:  # PyYAML reads the BOM and picks UTF-8 or UTF-16
            document = yaml.load(file, _TextLoader)
    except FileNotFoundError:
        raise NotFoundError(f"The config {path} does not exist. Check the path.") from None
    except OSError as error:
        raise StorageError(
            f"Cannot read the config {path}: {error.strerror}. Give the path of a YAML file."
        ) from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise FormatError(
            f"{path}{line}: this is not valid YAML ({error.problem}). Use plain spaces, not "
            "tabs or non-breaking ones, and put quotes around a value that starts with {workspace}."
        ) from None
    except (yaml.YAMLError, ValueError):
        raise FormatError(f"{path} is not YAML text. Save the config as UTF-8.") from None
    if not isinstance(document, dict):
        raise FormatError(f"{path} holds no keys. A config is YAML of the form `key: value`.")
    return document


def with_override(document: dict[str, Any], override: str) -> dict[str, Any]:
    """A copy of `document` with one `dotted.key=value` set.

    A list's entry is chosen by its name or index: `runner.fit.epochs`, `runner.0.epochs` and
    `runner[0].epochs` all work.
    """
    key, equals, text = (part.strip() for part in override.partition("="))
    if not equals or not key:
        raise ArgumentError(f"--set {override}: expected key=value, such as train.epochs=2.")
    value: Any = text
    # Anything but a list is text as typed: to YAML, `{workspace}/data` would be a broken mapping.
    if text.startswith(("[", "'", '"')) or text in ("null", "~"):
        try:
            value = yaml.load(text, _TextLoader)
        except (yaml.YAMLError, ValueError):
            raise ArgumentError(
                f"--set {override}: cannot read the value. Write a list as [1, 2, 3]."
            ) from None
    parts = re.sub(r"\[([^\]]*)\]", r".\1", key).split(".")
    return _replace(document, parts, 0, value)


def _replace(node: Any, parts: list[str], depth: int, value: Any) -> Any:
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


def entry_name(entry: Any, index: int) -> str:
    """What a list's entry is called in a dotted key."""
    name = entry.get("name") if isinstance(entry, dict) else None
    return name if isinstance(name, str) and name else str(index)
