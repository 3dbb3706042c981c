"""What a config means, whichever dialect it was written in.

A value that can only be checked later, against the files or the machine, carries the dotted key
that it has in the user's own file, so that an error can name it.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from jaxfluid.errors import ArgumentError

Task = Literal["train", "infer"]


@dataclass(frozen=True)
class KeyedPath:
    """A path, and the key that gave it."""

    path: Path
    key: str


@dataclass(frozen=True)
class Device:
    """The devices of a run, from the keys `device` and `mesh` of the section `key`.

    `platform`, `count` and `shard_tables` are as in `jf.sharding.Layout`. `gpus` are the numbers of
    the GPUs to use, or empty for all.
    """

    key: str
    platform: str | None = None
    count: int | None = None
    shard_tables: bool | None = None
    gpus: tuple[int, ...] = ()


@dataclass(frozen=True)
class Cluster:
    """The key that asks for several processes, and how many the command starts here, if any."""

    key: str
    local_workers: int | None = None


@dataclass(frozen=True)
class Data:
    """Files or folders of data lines."""

    paths: tuple[KeyedPath, ...]
    batch_size: int


@dataclass(frozen=True)
class ModelConfig:
    """The arguments of `TDM` and `search`, from the section `key`. None means "from the tree"."""

    key: str
    input_emb_size: int
    node_emb_size: int | None
    neg_sampling_list: tuple[int, ...] | None
    output_positive: bool
    share_negatives: int | None
    act: str | None
    top_k: int
    beam: int | None
    seed: int

    def __post_init__(self) -> None:
        if self.beam is not None and self.beam < self.top_k:
            raise ArgumentError(
                f"{self.key}.beam is {self.beam}, but should be at least topK, {self.top_k}."
            )


@dataclass(frozen=True)
class OptimizerConfig:
    """The optimizer. Only SGD uses `reg`, its L2 coefficient."""

    name: Literal["sgd", "adam", "adagrad"]
    learning_rate: float
    reg: float


@dataclass(frozen=True)
class TreeConfig:
    """The tree files of a cold start, from the section `key`, and the sizes that the file states.

    `load_key` names the switch that turned loading off, or is None if it is on.
    """

    key: str
    load_key: str | None
    layer: KeyedPath | None
    travel: KeyedPath | None
    info: KeyedPath | None
    emb: KeyedPath | None
    sizes_key: str
    sizes: dict[str, int | tuple[int, ...]]


@dataclass(frozen=True)
class Saving:
    """Where checkpoints go, every `interval` epochs or steps. None saves only at the end."""

    folder: KeyedPath
    interval: int | None
    save_last: bool = True


@dataclass(frozen=True)
class Export:
    """Where the search is exported, and under which names. `key` + "feed_varnames" is a key."""

    saving: Saving
    feed_varnames: tuple[str, ...]
    fetch_varnames: tuple[str, ...]
    key: str

    def __post_init__(self) -> None:
        feeds, fetches = list(self.feed_varnames), list(self.fetch_varnames)
        if len(feeds) > 1:
            raise ArgumentError(
                f"{self.key}feed_varnames is {feeds}, but the search has one input, the queries. "
                "Give one name, or none."
            )
        if len(fetches) > 2 or len(set(fetches)) < len(fetches):
            raise ArgumentError(
                f"{self.key}fetch_varnames is {fetches}, but the search has two outputs, the items "
                "and their scores. Give at most one name for each."
            )


@dataclass(frozen=True)
class TrainRun:
    """One training run. `warm_start` is read, and `initial_model` is written before step 0."""

    name: str
    data: Data
    epochs: int
    device: Device | None = None
    print_interval: int | None = None
    warm_start: KeyedPath | None = None
    initial_model: KeyedPath | None = None
    by_epoch: Saving | None = None
    by_step: Saving | None = None
    export: Export | None = None
    cluster: Cluster | None = None
    history_csv: KeyedPath | None = None
    tensorboard_dir: KeyedPath | None = None


@dataclass(frozen=True)
class InferRun:
    """One search over test data.

    `model` is a checkpoint or a folder of them, of which the newest is used. None means the model
    that the run before this one has just trained.
    """

    name: str
    data: Data
    model: KeyedPath | None
    device: Device | None = None
    output: KeyedPath | None = None


@dataclass(frozen=True)
class TdmConfig:
    """A validated config. `runs` holds what the task does, in order."""

    path: Path
    model: ModelConfig
    optimizer: OptimizerConfig
    tree: TreeConfig
    runs: tuple[TrainRun | InferRun, ...]
