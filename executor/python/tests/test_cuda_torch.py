"""PyTorch's own tensors and streams. These need a real GPU."""

import numpy as np
import pytest
from helpers import ARITHMETIC, model

import oarlock
import oarlock.onnxruntime as ort

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no GPU")


def late_ones(*shape):
    """A tensor that the current stream fills only after some hundred milliseconds."""
    tensor = torch.zeros(shape, device="cuda")
    torch.cuda.synchronize()
    torch.cuda._sleep(500_000_000)
    return tensor.fill_(1)


@pytest.mark.parametrize("gives_stream", [False, True])
def test_inputs_and_outputs_are_ordered_with_pytorchs_stream(gives_stream):
    executor = oarlock.Executor(ARITHMETIC, device="cuda:0")
    y = torch.ones(2, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        stream = torch.cuda.current_stream() if gives_stream else None
        # The first run compiles kernels, which would give the input time to arrive.
        for _ in range(3):
            outputs = executor.queue({"x": late_ones(4, 2), "y": y}, stream=stream)
            assert torch.from_dlpack(outputs["sum"]).sum().item() == 16


def test_synchronize_inputs_waits_for_pytorch():
    session = ort.InferenceSession(ARITHMETIC, providers=["CUDAExecutionProvider"])
    total = torch.empty(4, 2, device="cuda")
    for _ in range(3):
        x = late_ones(4, 2)
        binding = session.io_binding()
        binding.bind_input("x", "cuda", 0, np.float32, x.shape, x.data_ptr())
        binding.bind_cpu_input("y", np.ones(2, np.float32))
        binding.bind_output("sum", "cuda", 0, np.float32, total.shape, total.data_ptr())
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        assert total.sum().item() == 16


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_the_last_column_of_one_row_of_halves(name):
    executor = oarlock.Executor(
        model(f"twice ({name}[1, 1] x) => ({name}[1, 1] y) {{ y = Add(x, x) }}"), device="cuda:0"
    )
    x = torch.tensor([[1, 2, 3]], dtype=getattr(torch, name), device="cuda")[:, -1:]
    assert torch.equal(torch.from_dlpack(executor.queue({"x": x})["y"]), x + x)
