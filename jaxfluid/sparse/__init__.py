"""Gradients and updates that hold only the rows of a table that a batch used."""

from jaxfluid.sparse._gradient import value_and_grad
from jaxfluid.sparse._gradient import value_grad_and_reach as value_grad_and_reach
from jaxfluid.sparse._selected_rows import (
    SelectedRows,
    apply_updates,
    densify,
    is_selected_rows,
    set_rows,
)

__all__ = ["SelectedRows", "apply_updates", "densify", "is_selected_rows", "value_and_grad"]
