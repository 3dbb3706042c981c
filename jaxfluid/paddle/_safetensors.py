"""safetensors files, which Paddle 3 can write under any suffix."""

from pathlib import Path

import numpy as np
import safetensors

from jaxfluid._files import reading
from jaxfluid.errors import FormatError


def starts_as_safetensors(start: bytes) -> bool:
    return start[8:9] == b"{" and any(start[:4]) and not any(start[4:8])


def read(path: Path) -> dict[str, np.ndarray]:
    with reading(path):
        try:
            # NumPy knows bfloat16 by name, because JAX has registered it.
            with safetensors.safe_open(path, framework="numpy") as file:
                return {key: file.get_tensor(key) for key in file.offset_keys()}
        except (safetensors.SafetensorError, AttributeError, TypeError, ValueError) as error:
            raise FormatError(f"Cannot read the safetensors file {path}: {error}.") from None
