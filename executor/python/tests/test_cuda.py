"""Tensors and streams of a GPU. `cargo xtask test --python` supplies a stand-in for one."""

import ctypes
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import ARITHMETIC, Foreign, floats, same

import oarlock
import oarlock.onnxruntime as ort

pytestmark = pytest.mark.skipif(ort.get_device() != "GPU", reason="it needs a GPU or the stand-in")

X, Y = floats([1, 2], [3, 4]), floats(10, 20)


@pytest.fixture(scope="module")
def executor():
    return oarlock.Executor(ARITHMETIC, device="cuda:0")


def test_a_tensor_crosses_through_dlpack_without_leaving_the_gpu(executor):
    first = executor.queue({"x": X, "y": Y})["sum"]
    assert (first.device, first.__dlpack_device__()) == ("cuda:0", (2, 0))
    second = executor.queue({"x": Foreign(first), "y": Y})["sum"]
    with pytest.raises(oarlock.InputError, match='input "x" is on cuda:0, where it cannot be read'):
        oarlock.Executor(ARITHMETIC).run({"x": Foreign(first), "y": Y})
    del first
    same(oarlock.Executor(ARITHMETIC, device="cuda:0").run({"x": second, "y": Y})["sum"], X + 3 * Y)
    same(np.from_dlpack(second, device="cpu"), X + 2 * Y)


def test_a_run_takes_its_turn_on_the_callers_stream(executor):
    driver, context, stream = ctypes.CDLL("libcuda.so"), ctypes.c_void_p(), ctypes.c_void_p()
    assert driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == driver.cuCtxSetCurrent(context) == 0
    assert driver.cuStreamCreate(ctypes.byref(stream), 1) == 0
    # PyTorch's default stream has the handle 0.
    for given in (stream.value, SimpleNamespace(cuda_stream=0), SimpleNamespace(__cuda_stream__=lambda: (0, 0))):
        first = executor.queue({"x": X, "y": Y}, stream=given)["sum"]
        same(executor.run({"x": Foreign(first), "y": Y}, stream=given)["sum"], X + 2 * Y)
    with pytest.raises(oarlock.InputError, match="the executor runs on cpu"):
        oarlock.Executor(ARITHMETIC).run({"x": X, "y": Y}, stream=stream.value)


def test_a_session_binds_the_gpus_memory():
    session = ort.InferenceSession(ARITHMETIC, providers=["CUDAExecutionProvider"])
    assert session.get_providers() == ["CUDAExecutionProvider", "CPUExecutionProvider"]
    x, y, target = (ort.OrtValue.ortvalue_from_numpy(array, "cuda", 0) for array in (X, Y, np.zeros_like(X)))
    binding = session.io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, x.shape(), x.data_ptr())
    binding.bind_ortvalue_input("y", ort.OrtValue.from_dlpack(y))
    binding.bind_output("sum", "cuda")
    binding.bind_output("product", "cuda", 0, np.float32, target.shape(), target.data_ptr())
    session.run_with_iobinding(binding)
    assert [value.device_name() for value in binding.get_outputs()] == ["cuda", "cuda"]
    same(binding.copy_outputs_to_cpu(), [X + Y, X * Y])
    same(target.numpy(), X * Y)
