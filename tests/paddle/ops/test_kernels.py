"""The op table against the kernels and op definitions of each installed Paddle."""

import json
import subprocess

import pytest

from jaxfluid.paddle import ops
from jaxfluid.paddle.ops._exceptions import EXCEPTIONS
from tests.paddle.ops.kernels import (
    API,
    WITH_ALL_OF_NN,
    kernels,
    python_of,
    source_folder,
    with_entries,
)

ATTRIBUTES = """
import json, paddle
framework = (paddle.base if hasattr(paddle, "base") else paddle.fluid).framework
print(json.dumps({op.type: [a.name for a in op.attrs] for op in framework.get_all_op_protos()}))
"""


def test_no_exception_has_an_entry():
    assert with_entries(set(EXCEPTIONS)) == set()


def test_each_kernel_has_an_entry_or_a_reason():
    names = kernels(source_folder(python_of(3)), WITH_ALL_OF_NN)
    assert sorted(names - with_entries(names)) == sorted(EXCEPTIONS)


def test_at_least_340_of_the_375_kernels_have_an_entry():
    names = kernels(source_folder(python_of(3)), API)
    assert len(names) == 375 and len(with_entries(names)) >= 340


@pytest.mark.parametrize("major", [1, 2])
def test_each_entry_knows_every_attribute_that_paddle_defines_for_its_op(major):
    defined = json.loads(subprocess.check_output([python_of(major), "-c", ATTRIBUTES]))
    unknown = []
    for op in defined.keys() & {name for is_pir, name in ops.TABLE if not is_pir}:
        entry = ops.TABLE[False, op]
        for name in (entry.rename.get(name, name) for name in defined[op]):
            is_known = name in {*entry.only, *entry.ignore, *ops.HARMLESS}
            # The reader joins `fp32_values` and its like into `values`.
            if not (is_known or entry.is_attribute(name) or name.endswith("_values")):
                unknown.append(f"{op}.{name}")
    assert sorted(unknown) == []
