"""Array functions with Paddle's semantics, shared by layers and imported programs."""

from jaxfluid.functional._activation import activation
from jaxfluid.functional._dropout import dropout
from jaxfluid.functional._embedding import checked_ids, embedding, take_rows
from jaxfluid.functional._linear import linear
from jaxfluid.functional._loss import mse_loss

__all__ = ["activation", "checked_ids", "dropout", "embedding", "linear", "mse_loss", "take_rows"]
