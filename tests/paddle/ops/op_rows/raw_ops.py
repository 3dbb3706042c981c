"""Ways to put an op in a row when Paddle's public functions do not. Python 3.7 runs this too."""

import ctypes
import subprocess
import tempfile
from pathlib import Path

import kernel
import paddle
from kernel import MAJOR

DECLARE = """
#include "paddle/phi/core/kernel_factory.h"
extern "C" void declare(const char* name) {
  for (auto dtype : {phi::DataType::FLOAT32, phi::DataType::FLOAT16, phi::DataType::INT8}) {
    phi::KernelKey key(phi::Backend::GPU, phi::DataLayout::ALL_LAYOUT, dtype);
    phi::KernelFactory::Instance().kernels()[name][key] = phi::Kernel();
  }
}
"""


def declare_gpu_kernels(names):
    """Lets the CPU wheel of Paddle 3 write ops that only CUDA builds have. It needs g++.

    That wheel knows their operands and shapes, but refuses a dtype for which it lists no kernel.
    """
    if MAJOR < 3:
        return
    libraries = paddle.sysconfig.get_lib()
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "declare.so")
        command = ["g++", "-std=c++17", "-shared", "-fPIC", "-w", "-x", "c++", "-", "-o", built]
        command += ["-I", paddle.sysconfig.get_include(), "-L", libraries, "-lphi_core", "-lcommon"]
        subprocess.run([*command, "-Wl,-rpath," + libraries], input=DECLARE.encode(), check=True)
        library = ctypes.CDLL(str(built))
    for name in names.split():
        library.declare(name.encode())


def described(kind, inputs, like, outputs="out", **attributes):
    """`appended` for an op whose shapes only CUDA builds can infer. They are that of `like`."""
    with_shape = paddle.assign(like)
    desc, helper = with_shape.op.desc, paddle.base.layer_helper.LayerHelper(kind)
    desc.set_type(kind)
    desc.remove_input("X")
    desc.remove_output("Out")
    for slot, x in inputs.items():
        desc.set_input(slot, [x.name])
    made = [with_shape]
    made += [
        helper.create_variable_for_type_inference("float32", shape=like.shape)
        for _ in outputs.split()[1:]
    ]
    for slot, y in zip(outputs.split(), made):  # noqa: B905
        desc.set_output(slot, [y.name])
    for name, value in attributes.items():
        desc._set_attr(name, value)
    desc.check_attrs()
    return made


def appended(kind, inputs, outputs="Out", **attributes):
    """The outputs of a protobuf op: words such as `Out` or, if not float32, `Ids:int64`."""
    words = (word.partition(":") for word in outputs.split())
    dtypes = {slot: dtype or "float32" for slot, _, dtype in words}
    return kernel.appended(kind, inputs, dtypes, **attributes)


def exported_as(kernel, equivalent):
    """For a kernel that the CPU wheel writes but cannot run: Paddle runs `equivalent` instead."""
    return lambda *xs: (equivalent if paddle.in_dynamic_mode() else kernel)(*xs)


def fixed(x):
    """`x` without a gradient, for an input of which Paddle has none."""
    x = x * 1
    x.stop_gradient = True
    return x
