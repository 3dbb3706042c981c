"""PaddlePaddle Fluid's way of working, as a functional JAX library."""

import lazy_loader

# The names are listed in __init__.pyi and imported on first use, so that `import jaxfluid` and
# `jaxfluid --help` pay for neither JAX nor Orbax.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
