"""What a benchmark yields, and the file that keeps it between runs."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import TypeAdapter


@dataclass(frozen=True)
class Contender:
    """A library at one of its settings."""

    library: str
    version: str = ""
    setting: str = ""

    def __str__(self) -> str:
        name = f"{self.library} {self.version}".strip()
        return f"{name}, {self.setting}" if self.setting else name


OURS = Contender("jaxfluid")


@dataclass(frozen=True)
class Row:
    """Median seconds for one piece of work: ours, and each peer's at every setting tried.

    With a `unit`, such as "queries", the seconds are for one of them and are shown as a rate.
    """

    work: str
    ours: float
    peers: tuple[tuple[Contender, float], ...]
    unit: str = ""

    @classmethod
    def of(cls, work: str, seconds: Mapping[Contender, float], unit: str = "") -> Self:
        peers = tuple(pair for pair in seconds.items() if pair[0] != OURS)
        return cls(work, seconds[OURS], peers, unit)

    def best_peers(self) -> list[tuple[Contender, float]]:
        """Each library at its best version and setting, the fastest first."""
        best: dict[str, tuple[Contender, float]] = {}
        for peer, seconds in sorted(self.peers, key=lambda pair: pair[1]):
            best.setdefault(peer.library, (peer, seconds))
        return list(best.values())


@dataclass(frozen=True)
class Detail:
    """Figures that are no race, such as memory: a title, and phrases such as "flax 1.0 s"."""

    title: str
    phrases: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.title}: {'; '.join(self.phrases)}."


@dataclass(frozen=True)
class Result:
    """One run of one benchmark. `setup` names the software and the hardware."""

    setup: str
    rounds: int
    rows: tuple[Row, ...] = ()
    details: tuple[Detail, ...] = ()
    left_out: tuple[str, ...] = ()
    failure: str = ""


_FORMAT = TypeAdapter(dict[str, Result])


def read_results(path: Path) -> dict[str, Result]:
    """The latest result of each benchmark, by its name."""
    return _FORMAT.validate_json(path.read_bytes()) if path.exists() else {}


def keep_result(path: Path, name: str, result: Result) -> None:
    """Replace one benchmark's result, and leave the others."""
    draft = path.with_name(f"{path.name}.new")
    draft.write_bytes(_FORMAT.dump_json(read_results(path) | {name: result}, indent=1))
    draft.replace(path)
