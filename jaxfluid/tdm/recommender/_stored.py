"""A recommender as one checkpoint: its state dict, with the ids and settings attached."""

import dataclasses
import json

import jax.numpy as jnp
import numpy as np

from jaxfluid import checkpoint
from jaxfluid.atomic import PathLike
from jaxfluid.checkpoint._load import load_with_attachment
from jaxfluid.checkpoint._save import save_with_attachment
from jaxfluid.errors import FormatError
from jaxfluid.tdm.recommender._catalog import Catalog
from jaxfluid.tdm.recommender._model import buffers_of, tree_in
from jaxfluid.tdm.recommender._parts import Parts
from jaxfluid.tdm.recommender._retrieve import Fitted
from jaxfluid.tdm.recommender._settings import Settings

VERSION = 1
_VERSION_KEY = "recommender_version"


def save(parts: Parts, path: PathLike) -> None:
    fitted, catalog, trained_on = parts
    attachment = {
        "ids": np.frombuffer(json.dumps(catalog.ids).encode(), np.uint8),
        "counts": catalog.counts,
        "settings": dataclasses.asdict(fitted.network.settings),
        "trained_on": trained_on,
    }
    state = fitted.params | fitted.buffers
    save_with_attachment(state, attachment, path, metadata={_VERSION_KEY: VERSION})


def load(path: PathLike) -> Parts:
    version = checkpoint.read_metadata(path).get(_VERSION_KEY)
    if version is None:
        raise FormatError(
            f"{path} is a checkpoint, but not of a recommender. Open it with jf.load."
        )
    if version != VERSION:
        raise FormatError(
            f"{path} has recommender format {version}, and this jaxfluid reads format {VERSION}. "
            "Upgrade jaxfluid."
        )
    state, attached = load_with_attachment(path)
    tree = tree_in(state)
    tables = buffers_of(tree)
    params = {key: jnp.asarray(value) for key, value in state.items() if key not in tables}
    catalog = Catalog(tuple(json.loads(attached["ids"].tobytes())), np.asarray(attached["counts"]))
    fitted = Fitted.of(tree, Settings(**attached["settings"]), params)
    return Parts(fitted, catalog, attached["trained_on"])
