"""The decay objects that Fluid's early `save_persistables` pickled under `optimizers/`."""

import dataclasses
import logging
from typing import Any

from jaxfluid._atomic import PathLike
from jaxfluid._files import as_path, head, reading
from jaxfluid.errors import FormatError
from jaxfluid.optimizer import ScheduleState, decay
from jaxfluid.paddle.formats import _pickle

_log = logging.getLogger("jaxfluid.paddle")


def load_decays(dirname: PathLike) -> dict[str, ScheduleState]:
    """Each optimizer's decay, by its name, as a state for `current_lr` and `with_schedule`."""
    folder, states = as_path(dirname) / "optimizers", {}
    with reading(folder):
        files = sorted(path for path in folder.rglob("*") if path.is_file())
    for path in files:
        name = path.relative_to(folder).as_posix()
        if "/." in f"/{name}" or not head(path).startswith(b"\x80"):
            _log.info("Skipped %s, which is hidden or not a pickle.", path)
            continue
        pickled, _ = _pickle.read(path, decays=True)
        try:
            states[name] = ScheduleState.create(_schedule(pickled))
        except (LookupError, TypeError, ValueError, ArithmeticError) as error:
            raise FormatError(f"{path} is not one of Fluid's decays: {error!r}.") from None
    return states


def _schedule(pickled: Any) -> Any:
    """The schedule that goes on from where the pickled one had got to."""
    if not isinstance(pickled, _pickle.PickledDecay):
        raise TypeError(f"it holds a {type(pickled).__name__}")
    kind, saved = getattr(decay, pickled.kind), dict(pickled.attributes)
    saved |= {"begin": saved["step_num"], "step": saved["step_size"]}
    if kind is decay.LinearLrWarmup:
        # Fluid kept only the slope, and its warm-up did start from 0.
        saved |= {
            "start_lr": 0.0,
            "end_lr": saved["lr_ratio_before_warmup"] * float(saved["warmup_steps"]),
        }
        if isinstance(saved["learning_rate"], _pickle.PickledDecay):
            saved["learning_rate"] = _schedule(saved["learning_rate"])
    names = (field.name for field in dataclasses.fields(kind) if field.compare)
    return kind(**{name: saved[name] for name in names if name in saved})
