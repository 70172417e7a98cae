"""A decoder's caches, in a scope and in the caller's memory."""

import numpy as np
import onnxruntime
import pytest
from helpers import floats, model, same
from onnx import parser

import oarlock
import oarlock.onnxruntime

# One layer, with the subgraph on its mask that onnxruntime-genai's builder writes.
LAYER = """
    <ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>
    decoder (float[b, n, 64] x, int64[b, t] mask, float[b, 1, p, 16] keys, float[b, 1, p, 16] values)
        => (float[b, n, 32] y, float[b, 1, q, 16] next_keys, float[b, 1, q, 16] next_values)
        <int64[1] ones = {1}, int64 one = {1}> {
        totals = ReduceSum <keepdims = 0> (mask, ones)
        lasts = Sub(totals, ones)
        last = Cast <to = 6> (lasts)
        shape = Shape(mask)
        length = Gather(shape, one)
        total = Cast <to = 6> (length)
        y, next_keys, next_values = com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 1>
            (x, "", "", keys, values, last, total)
    }
"""
DECODER = parser.parse_model(LAYER).SerializeToString()
CARRY = {"next_keys": "keys", "next_values": "values"}
TOKENS = np.random.default_rng(0).standard_normal((1, 12, 64), np.float32)


def step(start, end):
    return {"x": TOKENS[:, start:end], "mask": np.ones((1, end), np.int64)}


def empty_caches(length=0):
    return {name: np.zeros((1, 1, length, 16), np.float32) for name in CARRY.values()}


def wanted():
    return onnxruntime.InferenceSession(DECODER).run(None, step(0, 12) | empty_caches())


def test_a_text_is_generated_with_one_plan_and_can_be_cut_back():
    executor = oarlock.Executor(DECODER, carry=CARRY)
    y, keys, _ = wanted()
    prompt = oarlock.Scope()
    for name, cache in empty_caches().items():
        prompt[name] = cache
    executor.run(step(0, 4), outputs=["y"], scope=prompt)
    text = prompt.child()
    misses = set()
    for position in [4, 5, 6, 7, 5, 6]:
        text.truncate(position)
        outputs = executor.run(step(position, position + 1), outputs=["y"], scope=text)
        np.testing.assert_allclose(outputs["y"], y[:, position : position + 1], atol=1e-5)
        misses.add(executor.statistics().plan_misses)
    assert len(misses) == 1
    same(text["keys"], keys[:, :, :7])
    same(prompt["keys"], keys[:, :, :4])
    assert executor.statistics().state_bytes > 0
    del prompt, text
    assert executor.statistics().state_bytes == 0


def test_a_cache_of_16_bits_is_read_where_it_lies_with_one_plan():
    executor = oarlock.Executor(
        parser.parse_model(LAYER.replace("float[", "float16[")).SerializeToString(), carry=CARRY
    )
    y, _, _ = wanted()
    text = oarlock.Scope()
    for name, cache in empty_caches().items():
        text[name] = cache.astype(np.float16)
    misses = []
    for start, end in [(0, 6), (6, 7), (7, 8), (8, 9)]:
        inputs = step(start, end) | {"x": TOKENS[:, start:end].astype(np.float16)}
        np.testing.assert_allclose(executor.run(inputs, outputs=["y"], scope=text)["y"], y[:, start:end], atol=4e-3)
        misses.append(executor.statistics().plan_misses)
    assert misses[1] == misses[-1]


def test_a_cache_of_one_window_gives_what_a_whole_one_does():
    def with_attributes(attributes):
        return parser.parse_model(LAYER.replace("<num_heads", f"<{attributes}, num_heads")).SerializeToString()

    whole = onnxruntime.InferenceSession(with_attributes("local_window_size = 3"))
    (y,) = whole.run(["y"], step(0, 12) | empty_caches())
    executor = oarlock.Executor(with_attributes("local_window_size = 3, sliding_window_cache = 1"), carry=CARRY)
    scope = oarlock.Scope()
    for name, cache in empty_caches(5).items():
        scope[name] = cache + np.nan
    misses = []
    for position in range(12):
        outputs = executor.run(step(position, position + 1), outputs=["y"], scope=scope)
        np.testing.assert_allclose(outputs["y"], y[:, position : position + 1], atol=1e-5)
        misses.append(executor.statistics().plan_misses)
    assert misses == [misses[0]] * 5 + [misses[5]] * 7

    # Until it is full, the caller's own cache is only appended to.
    caches = {name: cache + 7 for name, cache in empty_caches(5).items()}
    for position in range(12):
        out = {output: caches[name] for output, name in CARRY.items()}
        outputs = executor.run(step(position, position + 1) | caches, out=out)
        np.testing.assert_allclose(outputs["y"], y[:, position : position + 1], atol=1e-5)
        assert (caches["keys"][:, :, position + 1 :] == 7).all()


@pytest.mark.parametrize("runtime", [onnxruntime, oarlock.onnxruntime])
def test_a_cache_that_is_bound_as_input_and_output_is_appended_to(runtime):
    session = runtime.InferenceSession(DECODER)
    y, keys, _ = wanted()
    caches = empty_caches(16)
    caches["keys"][:] = 7
    binding = session.io_binding()
    for output, name in CARRY.items():
        value = runtime.OrtValue.ortvalue_from_numpy(caches[name])
        binding.bind_ortvalue_input(name, value)
        binding.bind_ortvalue_output(output, value)
    for start, end in [(0, 4), (4, 5), (5, 6)]:
        for name, array in step(start, end).items():
            binding.bind_cpu_input(name, array)
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        np.testing.assert_allclose(binding.copy_outputs_to_cpu()[2], y[:, start:end], atol=1e-5)
    same(caches["keys"][:, :, :6], keys[:, :, :6])
    assert (caches["keys"][:, :, 6:] == 7).all()


def test_an_output_goes_into_an_array_that_may_overlap_an_input():
    executor = oarlock.Executor(model("g (float[n] x) => (float[n] y, float[n] z) { y = Neg(x) z = Add(x, x) }"))
    memory = floats(1, 2, 3)
    outputs = executor.run({"x": memory}, out={"y": memory})
    assert outputs["y"] is memory
    same([outputs["z"], memory], np.stack([floats(2, 4, 6), floats(-1, -2, -3)]))
    assert list(executor.run({"x": memory[:2]}, outputs=[], out={"z": memory[1:]})) == ["z"]
    same(memory, floats(-1, -2, -4))

    frozen = floats(0, 0, 0)
    frozen.flags.writeable = False
    for out, message in [
        ({"y": floats(0)}, r"is f32\[3\], but its buffer is f32\[1\]"),
        ({"y": frozen}, "must be a writable, contiguous array"),
        ({"y": memory, "z": memory}, "share memory"),
    ]:
        with pytest.raises(oarlock.InputError, match=message):
            executor.run({"x": floats(1, 2, 3)}, out=out)


STANDARD = {
    "attention": (0, 'y, next_keys, next_values = Attention <is_causal = 1> (x, x, x, "", keys, values)'),
    "scatter": (
        8,
        """next_keys = TensorScatter(keys, x, start)
        next_values = TensorScatter(values, x, start)
        y = Attention (x, next_keys, next_values, "", "", "", length)""",
    ),
}


@pytest.mark.parametrize(("room", "nodes"), STANDARD.values(), ids=STANDARD)
def test_standard_operators_append_to_a_carried_cache(room, nodes):
    layer = parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 24]>
        layer (float[1, 1, 1, 16] x, int64[1] start, float[1, 1, p, 16] keys, float[1, 1, p, 16] values)
            => (float[1, 1, 1, 16] y, float[1, 1, q, 16] next_keys, float[1, 1, q, 16] next_values)
            <int64[1] one = {{1}}> {{ length = Add(start, one) {nodes} }}
    """).SerializeToString()
    executor, session = oarlock.Executor(layer, carry=CARRY), onnxruntime.InferenceSession(layer)
    scope, caches = oarlock.Scope(), empty_caches(room)
    for name, cache in caches.items():
        scope[name] = cache
    for position in range(5):
        inputs = {"x": TOKENS[None, :, position : position + 1, :16], "start": np.array([position])}
        y, caches["keys"], caches["values"] = session.run(None, inputs | caches)
        np.testing.assert_allclose(executor.run(inputs, outputs=["y"], scope=scope)["y"], y, atol=1e-5)
        same(scope["keys"], caches["keys"])
    assert executor.statistics().state_bytes > 0
