"""A TDM model from a checkpoint that PaddleRec trained."""

from collections.abc import Sequence
from typing import Any

from jaxfluid import _atomic
from jaxfluid._files import as_path
from jaxfluid.errors import FormatError, JaxfluidError
from jaxfluid.paddle import from_state_dict
from jaxfluid.tdm import _weights
from jaxfluid.tdm._model import INPUT_KEY, TABLE_KEY, TDM
from jaxfluid.tdm.tree import Tree


def from_paddle(
    path: _atomic.PathLike,
    *,
    neg_sampling_list: Sequence[int] | None = None,
    output_positive: bool | None = None,
    act: str | None = None,
) -> tuple[TDM, dict[str, Any], dict[str, Any]]:
    """`(model, params, buffers)` from one epoch's folder, or the last epoch of a folder of them.

    The tree and the widths come from the files. The keywords are `TDM`'s. Paddle does not save
    them; for jaxfluid's own checkpoints they default to what was trained with.
    """
    folder, weights = _weights.read_newest(_weights.candidates(as_path(path)))
    try:
        tree = Tree.from_buffers(weights)
    except JaxfluidError as error:
        raise type(error)(f"{folder}: {error}") from None
    for key in (INPUT_KEY, TABLE_KEY):
        if len(getattr(weights.get(key), "shape", ())) != 2:
            raise FormatError(f"{folder} has no matrix {key!r}. Pass a whole TDM checkpoint.")
    widths = weights[INPUT_KEY].shape[0], weights[TABLE_KEY].shape[1]
    recorded = _weights.recorded_settings(folder)
    if neg_sampling_list is None:
        neg_sampling_list = recorded.get("neg_sampling_list")
    if output_positive is None:
        output_positive = recorded.get("output_positive", TDM.output_positive)
    model = TDM(tree, *widths, neg_sampling_list, output_positive, _weights.act_of(folder, act))
    return model, *from_state_dict(model, weights)
