"""The sections that all dialects share, and the workspace that their paths refer to."""

import difflib
import os
from collections.abc import Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from jaxfluid.errors import ArgumentError
from jaxfluid.tdm.config._types import Device, KeyedPath, ModelConfig, Saving, TreeConfig
from jaxfluid.tdm.config._yaml import LONGEST_TEXT

_WORKSPACE = "{workspace}"

# Marks a key that names a Paddle Python file, or a thread or parameter-server setting.
UNUSED = object()
Unused = Annotated[object, UNUSED]
AnyCase = BeforeValidator(lambda text: text.lower() if isinstance(text, str) else text)
OptimizerName = Annotated[Literal["sgd", "adam", "adagrad"], AnyCase]
Platform = Annotated[Literal["cpu", "gpu", "tpu"], AnyCase]
Names = Annotated[tuple[str, ...], BeforeValidator(lambda x: [x] if isinstance(x, str) else x)]
Interval = Annotated[int, Field(ge=-1)]  # PaddleRec writes "never" as -1


class Section(BaseModel):
    """A mapping that refuses unknown keys. A key left empty counts as absent."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_empty(cls, values: object) -> object:
        if not isinstance(values, dict):
            return values
        known = cls.known_keys()
        return {k: v for k, v in values.items() if k not in known or v not in (None, "")}

    @classmethod
    def known_keys(cls) -> dict[str, type["Section"] | None]:
        """Each key, with the section that it (or each entry of it) holds, if any."""
        keys = {}
        for name, field in cls.model_fields.items():
            kinds = (field.annotation, *get_args(field.annotation))
            inner = (k for k in kinds if isinstance(k, type) and issubclass(k, Section))
            keys[field.alias or name] = next(inner, None)
        return keys


@dataclass(frozen=True)
class Workspace:
    """The folder that `{workspace}` stands for."""

    folder: Path

    @classmethod
    def find(cls, name: str, config: Path, inputs: Iterable[str | None]) -> Self:
        """Tries `name` against the current folder, then the config's; else the config's folder.

        A name like `.` is a folder wherever one stands, so a candidate that holds one of the
        `inputs` (paths as the config writes them) is preferred to one that merely exists.
        """
        home = config.absolute().parent
        named = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises on an unknown user)
        candidates = [cls(f) for f in (named.absolute(), home / named, home) if os.path.isdir(f)]  # noqa: PTH112
        texts = [text for text in inputs if text and _WORKSPACE in text]
        holding = (c for c in candidates if any(os.path.lexists(c.path(text)) for text in texts))
        return next(holding, candidates[0])

    def path(self, text: str) -> Path:
        growth = text.count(_WORKSPACE) * (len(str(self.folder)) - len(_WORKSPACE))
        if len(text) + growth > LONGEST_TEXT or "\0" in text:
            raise ArgumentError(
                f"{text!r:.60} is no path: with {_WORKSPACE} written out, a path has at most "
                f"{LONGEST_TEXT:,} characters, and no NUL. Correct it."
            )
        return Path(os.path.expanduser(text).replace(_WORKSPACE, str(self.folder)))  # noqa: PTH111

    def keyed_path(self, text: str | None, key: str) -> KeyedPath | None:
        return KeyedPath(self.path(text), key) if text else None

    def saving(
        self, text: str | None, key: str, interval: int, save_last: bool = True
    ) -> Saving | None:
        folder = self.keyed_path(text, key)
        return Saving(folder, interval if interval > 0 else None, save_last) if folder else None


class Mesh(Section):
    devices: PositiveInt | None = None
    shard_tables: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_count(cls, value: object) -> object:
        return value if isinstance(value, dict) else {"devices": value}

    def to_device(
        self, key: str, platform: str | None, gpus: tuple[int, ...] = ()
    ) -> Device | None:
        device = Device(key, platform, self.devices, self.shard_tables, gpus)
        return None if device == Device(key) else device


class Reporting(Section):
    print_interval: PositiveInt | None = None
    history_csv: str | None = None
    tensorboard_dir: str | None = None

    def to_reporting(self, workspace: Workspace, key: str) -> dict[str, Any]:
        """The `TrainRun` fields of the same names."""
        return {
            "print_interval": self.print_interval,
            "history_csv": workspace.keyed_path(self.history_csv, f"{key}.history_csv"),
            "tensorboard_dir": workspace.keyed_path(self.tensorboard_dir, f"{key}.tensorboard_dir"),
        }


class HyperParameters(Section):
    input_emb_size: PositiveInt
    node_emb_size: PositiveInt | None = None
    neg_sampling_list: tuple[NonNegativeInt, ...] | None = None
    output_positive: bool = True
    share_negatives: PositiveInt | None = None
    top_k: PositiveInt = Field(1, alias="topK")
    act: str | None = None
    learning_rate: NonNegativeFloat = 0.001
    reg: NonNegativeFloat = 0.0001
    beam: PositiveInt | None = None
    seed: int = Field(0, ge=0, lt=2**31)

    def to_model(self, key: str) -> ModelConfig:
        names = {field.name for field in fields(ModelConfig)}
        return ModelConfig(key, **self.model_dump(include=names))


class TreeSizes(Section):
    max_layers: PositiveInt | None = None
    node_nums: PositiveInt | None = None
    leaf_node_nums: PositiveInt | None = None
    layer_node_num_list: tuple[PositiveInt, ...] | None = None
    child_nums: PositiveInt | None = None


class TreePaths(Section):
    tree_layer_path: str | None = None
    tree_travel_path: str | None = None
    tree_info_path: str | None = None
    tree_emb_path: str | None = None

    def texts(self) -> list[str | None]:
        return [getattr(self, name) for name in TreePaths.model_fields]

    def to_tree(
        self, workspace: Workspace, key: str, switch: str, sizes: TreeSizes, sizes_key: str
    ) -> TreeConfig:
        """`switch` is the dialect's name for the key that turns loading on."""
        layer, travel, info, emb = (
            workspace.keyed_path(getattr(self, name), f"{key}.{name}")
            for name in TreePaths.model_fields
        )
        stated = sizes.model_dump(include=set(TreeSizes.model_fields), exclude_none=True)
        load_key = None if getattr(self, switch) else f"{key}.{switch}"
        return TreeConfig(key, load_key, layer, travel, info, emb, sizes_key, stated)


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest of `choices`, or else all of them."""
    choices = list(choices)
    if near := nearest(word, choices):
        return f"Did you mean {near}?"
    return f"Choose from: {', '.join(choices)}." if choices else "There are none."


def nearest(word: str, choices: Iterable[str]) -> str | None:
    # Only the starts, since the cost of comparing grows with the square of the length.
    lowered = {choice.lower()[:64]: choice for choice in choices}
    near = difflib.get_close_matches(word.lower()[:64], lowered, n=1, cutoff=0.7)
    return lowered[near[0]] if near else None
