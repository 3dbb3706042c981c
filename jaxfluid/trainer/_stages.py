"""Fluid's context processors: stages that name their successors in a shared dict."""

from collections.abc import Callable, Mapping
from typing import Any

from jaxfluid.errors import TrainingError

Context = dict[str, Any]
Handler = Callable[[Context], None]
STAGES = ("uninit", "init_pass", "startup_pass", "train_pass", "infer_pass", "terminal_pass")


def run_stages(context: Context, handlers: Mapping[str, Handler]) -> None:
    """Calls the handler of `context["status"]` until one sets `context["is_exit"]`."""
    while not context.get("is_exit"):
        status: Any = context.get("status")
        if status not in handlers:
            raise TrainingError(
                f"There is no stage {status!r}. Register it, or use one of "
                f"{', '.join(map(str, handlers))}."
            )
        handlers[status](context)
        if context.get("status") == status and not context.get("is_exit"):
            raise TrainingError(
                f"The handler of {status!r} did not move on. It must set context['status'] "
                "to the next stage, or context['is_exit'] to True."
            )
