"""Tensors and streams of a GPU. `cargo xtask test --python` supplies a stand-in for one."""

import ctypes
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import ARITHMETIC, LOOK_UP, Foreign, floats, python, same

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
    _, stream = new_stream()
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


def test_an_index_out_of_range_is_raised_by_every_way_to_the_result():
    inputs = {"table": Y, "at": np.array([2])}
    found = oarlock.Executor(LOOK_UP, device="cuda:0").queue(inputs)["found"]
    for read in (found.wait, found.numpy, found.__dlpack__):
        with pytest.raises(oarlock.InstructionError, match='"lookup"'):
            read()
    session = ort.InferenceSession(LOOK_UP, providers=["CUDAExecutionProvider"])
    binding = session.io_binding()
    for name, array in inputs.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("found", "cuda")
    with pytest.raises(Exception, match='"lookup"') as on_the_host:
        session.run(None, inputs)
    with pytest.raises(on_the_host.type, match='"lookup"'):
        session.run_with_iobinding(binding)


@pytest.mark.skipif("STAND_IN" not in os.environ, reason="it moves the stand-in's libraries about")
def test_pips_libraries_are_found_and_cuda_is_offered_only_with_them(tmp_path):
    stand_in = Path(os.environ["STAND_IN"])
    (tmp_path / "libcuda.so.1").symlink_to(stand_in / "libcuda.so.1")
    environment = {"LD_LIBRARY_PATH": str(tmp_path), "PYTHONPATH": os.environ["PYTHONPATH"]}
    program = """
        import warnings
        sys.path.insert(0, sys.argv[1])
        from helpers import ARITHMETIC
        import oarlock.onnxruntime as ort
        with warnings.catch_warnings(record=True) as caught:
            print(ort.InferenceSession(ARITHMETIC, providers=["CUDAExecutionProvider"]).get_providers()[0])
        print(*(warning.message for warning in caught))
    """
    # As a regular package, it hides any that are really installed.
    (tmp_path / "nvidia").mkdir()
    (tmp_path / "nvidia/__init__.py").touch()
    without = python(program, tmp_path, env=environment)
    assert without.startswith("CPUExecutionProvider")
    assert "pip install 'nvidia-cuda-nvrtc==13.*'" in without
    for package, library in (("cuda_nvrtc", "libnvrtc.so.12"), ("cublas", "libcublasLt.so.12")):
        folder = tmp_path / "nvidia" / package / "lib"
        folder.mkdir(parents=True)
        (folder / library).symlink_to(stand_in / "libcuda.so.1")
    assert python(program, tmp_path, env=environment) == "CUDAExecutionProvider"


def new_stream():
    driver, context, stream = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
    assert driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == driver.cuCtxSetCurrent(context) == 0
    assert driver.cuStreamCreate(ctypes.byref(stream), 1) == 0
    return driver, stream


def test_synchronize_inputs_waits_for_another_librarys_stream():
    session = ort.InferenceSession(ARITHMETIC, providers=["CUDAExecutionProvider"])
    x, y = (ort.OrtValue.ortvalue_from_numpy(array, "cuda", 0) for array in (X, Y))
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_input("y", y)
    binding.bind_output("sum")
    # Allocating may itself wait for the GPU, so a first run does that.
    session.run_with_iobinding(binding)
    driver, stream = new_stream()
    assert driver.cuMemsetD8Async(ctypes.c_void_p(x.data_ptr()), 0, ctypes.c_size_t(X.nbytes), stream) == 0
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    same(binding.copy_outputs_to_cpu(), [0 * X + Y])


class OldProducer:
    """Offers DLPack as it was before 1.0."""

    def __init__(self, tensor):
        self.tensor, self.__dlpack_device__ = tensor, tensor.__dlpack_device__

    def __dlpack__(self, stream=None):
        return self.tensor.__dlpack__(stream=stream)


def test_a_producer_that_takes_no_version_is_asked_again(executor):
    first = executor.queue({"x": X, "y": Y})["sum"]
    same(executor.run({"x": OldProducer(first), "y": OldProducer(Y.copy())})["sum"], X + 2 * Y)


def test_an_axis_of_one_element_may_have_any_stride(executor):
    capsule = executor.queue({"x": X[:1], "y": Y})["sum"].__dlpack__(stream=1)
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    tensor = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    # The strides follow the data, the device, the rank, the type and the shape.
    ctypes.POINTER(ctypes.c_int64).from_address(tensor + 32)[0] = 77
    value = ort.OrtValue.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: capsule, __dlpack_device__=lambda: (2, 0)))
    same(value.numpy(), X[:1] + Y)
