"""The entries of the op table; importing a module here registers its ops."""

from jaxfluid.paddle.ops import (
    _activation,
    _attention,
    _constants,
    _conv,
    _crf,
    _detection,
    _elementwise,
    _exceptions,
    _extension,
    _gather,
    _image,
    _linalg,
    _loss,
    _norm,
    _packed,
    _placing,
    _products,
    _quantization,
    _random,
    _reduce,
    _selection,
    _sequence,
    _sequence_loss,
    _shape,
    _signal,
    _slice,
    _special,
    _statistics,
    _structure,
    _windows,
)
from jaxfluid.paddle.ops._exceptions import EXCEPTIONS
from jaxfluid.paddle.ops._table import HARMLESS, TABLE, Entry, OpContext, supported_ops
from jaxfluid.paddle.ops._table import op as register_op

__all__ = ["OpContext", "register_op", "supported_ops"]
