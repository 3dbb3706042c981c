"""The examples in docstrings run, each in an empty folder and with the usual imports made."""

import doctest
import importlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid import functional, nn

ROOT = Path(__file__).resolve().parents[1]
IMPORTS = {"jax": jax, "jnp": jnp, "np": np, "jf": jf, "nn": nn, "F": functional}
MODULES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(ROOT.glob("jaxfluid/**/*.py"))
    if ">>> " in path.read_text(encoding="utf-8")
]


@pytest.mark.usefixtures("compile_quickly")
@pytest.mark.parametrize("name", MODULES)
@pytest.mark.slow
def test_the_examples_print_what_they_show(name, tmp_path_factory, monkeypatch):
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for example in doctest.DocTestFinder().find(importlib.import_module(name), globs=IMPORTS):
        monkeypatch.chdir(tmp_path_factory.mktemp("doctest"))
        runner.run(example)
    assert runner.tries and not runner.failures
