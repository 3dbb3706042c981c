"""A recommender as one checkpoint: its state dict, with the ids and settings attached."""

import dataclasses
import json
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxfluid import checkpoint
from jaxfluid._atomic import PathLike
from jaxfluid.checkpoint import load_with_attachment, save_with_attachment
from jaxfluid.errors import FormatError
from jaxfluid.tdm.recommender._catalog import Catalog
from jaxfluid.tdm.recommender._events import Histories
from jaxfluid.tdm.recommender._model import buffers_of, tree_in
from jaxfluid.tdm.recommender._parts import Parts, Unrecorded
from jaxfluid.tdm.recommender._retrieve import Fitted
from jaxfluid.tdm.recommender._settings import Settings
from jaxfluid.tdm.recommender._trained import TrainedLog

VERSION = 2
_VERSION_KEY = "recommender_version"


def save(parts: Parts, path: PathLike) -> None:
    fitted, catalog, trained_on, unrecorded = parts
    attachment: dict[str, Any] = {
        "ids": np.frombuffer(json.dumps(catalog.ids).encode(), np.uint8),
        "counts": catalog.counts,
        "settings": dataclasses.asdict(fitted.network.settings),
        "logs": [
            [log.users, log.items, log.histories.offsets, log.histories.items] for log in trained_on
        ],
    }
    if unrecorded is not None:
        attachment["trained_on"] = unrecorded.digest
    state = fitted.params | fitted.buffers
    save_with_attachment(state, attachment, path, metadata={_VERSION_KEY: VERSION})


def load(path: PathLike) -> Parts:
    version = checkpoint.read_metadata(path).get(_VERSION_KEY)
    if version is None:
        raise FormatError(
            f"{path} is a checkpoint, but not of a recommender. Open it with jf.load."
        )
    if version not in (1, VERSION):
        raise FormatError(
            f"{path} has recommender format {version}, and this jaxfluid reads up to {VERSION}. "
            "Upgrade jaxfluid."
        )
    state, attached, _ = load_with_attachment(path)
    tree = tree_in(state)
    tables = buffers_of(tree)
    params = {key: jnp.asarray(value) for key, value in state.items() if key not in tables}
    catalog = Catalog(tuple(json.loads(attached["ids"].tobytes())), np.asarray(attached["counts"]))
    fitted = Fitted.of(tree, Settings(**attached["settings"]), params)
    logs = tuple(
        TrainedLog(users, items, Histories(offsets, events))
        for users, items, offsets, events in attached.get("logs", ())
    )
    unrecorded = Unrecorded(attached["trained_on"]) if "trained_on" in attached else None
    return Parts(fitted, catalog, logs, unrecorded)
