"""Telling whether an object behaves as one of Paddle's own classes does."""

import inspect
from collections.abc import Iterable

# A subclass may replace these and still compute the same.
_HARMLESS = {"state_dict", "set_state_dict", "state_keys", "clear_grad", "clear_gradients"}


def stock_class(instance: object, package: object, names: Iterable[str]) -> tuple[str, str]:
    """Which of the classes `names` of `package` it is, and a method that it replaces; or ""."""
    stock = {getattr(package, name): name for name in names if hasattr(package, name)}
    kinds = type(instance).__mro__
    base = next((kind for kind in kinds if kind in stock), None)
    if base is None:
        return "", ""
    own = {name for owner in (instance, *kinds[: kinds.index(base)]) for name in vars(owner)}
    replaced = (
        name
        for name in sorted(own - _HARMLESS)
        if (name == "__call__" or not name.startswith("__"))
        and inspect.isfunction(getattr(base, name, None))
    )
    return stock[base], next(replaced, "")
