"""What a run takes and gives."""

import gc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from helpers import ARITHMETIC, LOOK_UP, Foreign, floats, model, same

import oarlock
import oarlock.onnxruntime

X, Y = np.arange(8, dtype=np.float32).reshape(4, 2), floats(10, 20)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


LAYOUTS = {
    "dense": X,
    "fortran": np.asfortranarray(X),
    "every other row": X[::2],
    "reversed": X[::-1, ::-1],
    "broadcast": np.broadcast_to(Y, (3, 2)),
    "read-only": read_only(X),
    "empty": X[:0],
}


@pytest.fixture(scope="module")
def arithmetic():
    return oarlock.Executor(ARITHMETIC)


@pytest.mark.parametrize("wrap", [np.asarray, Foreign])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_is_read(arithmetic, layout, wrap):
    x = LAYOUTS[layout]
    outputs = arithmetic.run({"x": wrap(x), "y": Y})
    assert list(outputs) == ["sum", "product"]
    same(outputs["sum"], x + Y)
    same(outputs["product"], x * Y)


def test_swapped_and_unaligned_bytes_and_lists_are_read(arithmetic):
    unaligned = np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(X.shape)
    for x in (X.astype(X.dtype.newbyteorder()), unaligned, X.tolist()):
        same(arithmetic.run({"x": x, "y": [10, 20]})["sum"], X + Y)


WAIT = model("""wait (float[1] limit) => (float[1] y) <bool yes = {1}, float[1] one = {1}> {
    y = Loop("", yes, one) <body = step (int64 trip, bool going, float[1] value) => (bool more, float[1] next) {
        next = Sin(value)
        more = Less(next, limit)
    }>
}""")


@pytest.mark.parametrize("wrap", [np.asarray, lambda array: np.broadcast_to(array, array.shape), Foreign])
def test_neither_inputs_nor_outputs_are_copied(wrap):
    """The run can end only by seeing a change that is made to its input while it is under way."""
    executor, limit = oarlock.Executor(WAIT), floats(2)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(executor.run, {"limit": wrap(limit)}, timeout=60)
        while not executor.statistics().plan_misses and not running.done():
            pass
        limit[:] = -2
        assert not running.result()["y"].flags.owndata


def test_results_outlive_later_runs_and_the_executor():
    executor = oarlock.Executor(ARITHMETIC)
    results = [executor.run({"x": X + step, "y": Y})["sum"] for step in range(20)]
    del executor
    gc.collect()
    for step, result in enumerate(results):
        same(result, X + step + Y)


def test_results_share_memory_with_nothing():
    graph = """copies (float[2] x) => (float[2] x, float[2] a, float[2] b, float[2] fixed) <float[2] w = {1, 2}>
        { a = Neg(x) b = Identity(a) fixed = Identity(w) }"""
    executor, x = oarlock.Executor(model(graph)), floats(3, 4)
    for _ in range(2):
        outputs = executor.run({"x": x})
        for result, wanted in zip(outputs.values(), ([3, 4], [-3, -4], [-3, -4], [1, 2]), strict=True):
            same(result, floats(*wanted))
            result[:] = 0
    same(x, floats(3, 4))


TYPES = {
    "float16": np.float16,
    "double": np.float64,
    "bfloat16": ml_dtypes.bfloat16,
    "float8e4m3fn": ml_dtypes.float8_e4m3fn,
    "int4": ml_dtypes.int4,
    "uint4": ml_dtypes.uint4,
    "bool": np.bool_,
    **{name: np.dtype(name) for bits in (8, 16, 32, 64) for name in (f"int{bits}", f"uint{bits}")},
}


@pytest.mark.parametrize("name", TYPES)
def test_each_element_type_goes_in_and_out(name):
    graph = f"""casts ({name}[n] x) => (float[n] wide, {name}[n] back)
        {{ wide = Cast<to = 1>(x) back = CastLike(wide, x) }}"""
    executor, x = oarlock.Executor(model(graph)), np.array([0, 1, -3, 7]).astype(TYPES[name])
    x = x[:2] if name in ("uint32", "uint64") else x
    outputs = executor.run({"x": x})
    assert executor.inputs[0].dtype == x.dtype.name
    same(outputs["wide"], x.astype(np.float32))
    same(outputs["back"], x)


@pytest.mark.parametrize(
    ("at", "message"),
    [
        (np.array([0], np.int32), r'input "at" is i32\[1\], but must be i64'),
        (np.array([[0]]), r'input "at" is i64\[1, 1\]'),
        (np.array([1j]), "holds complex128"),
        ([0.5], "holds 0.5, which does not fit the int64"),
        ([[0], [0, 1]], "is not an array"),
        ([None], "holds NoneType objects"),
        (None, 'input "at" is missing'),
    ],
)
def test_a_bad_input_is_named(at, message):
    with pytest.raises(oarlock.InputError, match=message):
        oarlock.Executor(LOOK_UP).run({"table": Y, "at": at})


def test_outputs_are_chosen_by_name(arithmetic):
    assert list(arithmetic.run({"x": X, "y": Y}, outputs=["product"])) == ["product"]
    with pytest.raises(oarlock.InputError, match='no output named "total"\n  the model gives: sum, product'):
        arithmetic.run({"x": X, "y": Y}, outputs=["total"])
    with pytest.raises(TypeError, match="as a list"):
        arithmetic.run({"x": X, "y": Y}, outputs=iter(["sum"]))


def test_inputs_need_their_names(arithmetic):
    with pytest.raises(oarlock.InputError, match=r"a dict with the keys \['x', 'y'\]"):
        arithmetic.run([X, Y])


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_a_queued_result_feeds_the_next_run(device):
    executor = oarlock.Executor(ARITHMETIC, device=device)
    first = executor.queue({"x": X, "y": Y})["sum"]
    assert (first.shape, first.dtype, first.device) == ((4, 2), "float32", device)
    same(executor.run({"x": first, "y": Y})["sum"], X + 2 * Y)
    same(oarlock.Executor(ARITHMETIC).run({"x": first, "y": Y})["sum"], X + 2 * Y)
    same(np.asarray(first), X + Y)


def test_dlpack_shares_a_queued_result(arithmetic):
    tensor = arithmetic.queue({"x": X, "y": Y})["sum"]
    first, second, copy = np.from_dlpack(tensor), np.from_dlpack(tensor), np.from_dlpack(tensor, copy=True)
    del tensor
    arithmetic.run({"x": X, "y": -Y})
    assert np.shares_memory(first, second)
    assert not np.shares_memory(first, copy)
    same(first, X + Y)


def test_pytorch_tensors_go_in_and_out(arithmetic):
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(X)
    for given in (x, x.T.contiguous().T, x[1:], torch.nn.Parameter(x)):
        result = torch.from_dlpack(arithmetic.queue({"x": given, "y": torch.from_numpy(Y)})["sum"])
        assert torch.equal(result, given + torch.from_numpy(Y))
    negate = oarlock.Executor(model("negate (bfloat16[n] x) => (bfloat16[n] y) { y = Neg(x) }"))
    narrow = torch.tensor([1.5, -2], dtype=torch.bfloat16)
    assert torch.equal(torch.from_dlpack(negate.queue({"x": narrow})["y"]), -narrow)


def test_a_sequence_is_a_list():
    graph = "grow (seq(float[]) items, float[n] x) => (seq(float[]) more) { more = SequenceInsert(items, x) }"
    executor = oarlock.Executor(model(graph))
    assert [(port.name, port.is_sequence) for port in executor.inputs] == [("items", True), ("x", False)]
    for items in ([], [X, np.array(5, np.float32), X[:0]]):
        for got, wanted in zip(executor.run({"items": items, "x": Y})["more"], [*items, Y], strict=True):
            same(got, wanted)
    with pytest.raises(oarlock.InputError, match="must be a list"):
        executor.run({"items": X, "x": Y})


def test_a_map_is_a_dictionary():
    graph = """rename (map(string, float) x) => (seq(map(int64, float)) y, map(string, float) z) {
        row = ai.onnx.ml.DictVectorizer<string_vocabulary = ["b", "a", "c"]>(x)
        y = ai.onnx.ml.ZipMap<classlabels_int64s = [7, 3, 5]>(row)
        z = Identity(x)
    }"""
    executor = oarlock.Executor(model(graph))
    kinds = [(port.key_dtype, port.dtype, port.is_sequence) for port in (*executor.inputs, *executor.outputs)]
    assert kinds == [("str", "float32", False), ("int64", "float32", True), ("str", "float32", False)]
    given = {"b": 1.5, "other": 4, "a": 2}
    outputs = executor.run({"x": given})
    assert outputs == executor.run({"x": [given]}) == {"y": [{3: 2, 5: 0, 7: 1.5}], "z": given}
    assert list(outputs["y"][0]) == [3, 5, 7]
    assert executor.run({"x": {}}) == {"y": [{3: 0, 5: 0, 7: 0}], "z": {}}
    with pytest.raises(oarlock.InputError, match="must be a dictionary"):
        executor.run({"x": X})
    with pytest.raises(oarlock.InputError, match="keys"):
        executor.run({"x": {1: 2.0}})

    session = oarlock.onnxruntime.InferenceSession(model(graph))
    assert [(value.type, value.shape) for value in (session.get_inputs()[0], session.get_outputs()[0])] == [
        ("map(string,tensor(float))", []),
        ("seq(map(int64,tensor(float)))", []),
    ]
    assert session.run(["y"], {"x": given}) == [outputs["y"]]


def test_a_map_may_hold_strings():
    graph = """spread (map(int64, string) x, map(int64, float) w)
    => (float[1, n] a, string[1, 3] b, string[1, 2] c, string[1, m] d) {
        a = ai.onnx.ml.CastMap(x)
        b = ai.onnx.ml.CastMap<cast_to = "TO_STRING", map_form = "SPARSE", max_map = 3>(x)
        c = ai.onnx.ml.DictVectorizer<int64_vocabulary = [5, 7]>(x)
        d = ai.onnx.ml.CastMap<cast_to = "TO_STRING">(w)
    }"""
    executor = oarlock.Executor(model(graph))
    outputs = executor.run({"x": {7: "1.5", 1: "-20"}, "w": {2: 0.5}})
    assert [y.tolist() for y in outputs.values()] == [[[-20, 1.5]], [["", "-20", ""]], [["", "1.5"]], [["0.5"]]]
    with pytest.raises(oarlock.Error, match="negative"):
        executor.run({"x": {-1: "1"}, "w": {}})


def test_an_absent_value_is_none():
    graph = """maybe (optional(float[2]) x) => (bool has, optional(float[2]) y)
        { has = OptionalHasElement(x) y = Identity(x) }"""
    executor = oarlock.Executor(model(graph))
    assert executor.run({}) == executor.run({"x": None}) == {"has": False, "y": None}
    outputs = executor.run({"x": Y})
    assert outputs["has"]
    same(outputs["y"], Y)


def test_strings_go_in_as_any_kind_and_come_out_as_objects():
    graph = "join (string[n, 1] a, string b) => (string[n, 1] joined) { joined = StringConcat(a, b) }"
    executor, words = oarlock.Executor(model(graph)), [["oar"], [""], ["åre 🚣"]]
    assert [(port.dtype, port.shape) for port in executor.inputs] == [("str", ("n", 1)), ("str", ())]
    arrays = [np.array(words, dtype) for dtype in (str, object, np.dtypes.StringDType())]
    for a in (words, *arrays, np.strings.encode(arrays[0])):
        same(executor.run({"a": a, "b": "s"})["joined"], np.array([["oars"], ["s"], ["åre 🚣s"]], object))
    same(executor.run({"a": [[""]], "b": ""})["joined"], np.array([[""]], object))
    same(executor.run({"a": arrays[0][:0], "b": ""})["joined"], np.empty((0, 1), object))
    queued = executor.queue({"a": [["a"]], "b": "b"})["joined"]
    assert queued.shape == (1, 1)
    same(queued.numpy(), np.array([["ab"]], object))
    for b, message in (("a\0", "NUL"), ("\ud800", "not valid Unicode"), (b"\xff", "not valid Unicode"), (1, "int")):
        with pytest.raises(oarlock.InputError, match=f'input "b" holds .*{message}'):
            executor.run({"a": words, "b": b})


def test_one_long_string_does_not_widen_the_others():
    graph = 'lower (string[n] x) => (string[n] y) { y = StringNormalizer<case_change_action = "LOWER">(x) }'
    texts = ["Long text " * 2000, *["Short"] * 999]
    # At the room of the longest, they would take 20 MB.
    y = oarlock.Executor(model(graph), memory_limit=1 << 20).run({"x": texts})["y"]
    assert y.tolist() == [text.lower() for text in texts]
    y[0] = "the caller's to change"


def test_a_program_on_rows_of_char_takes_strings(tmp_path):
    path = tmp_path / "rows.oar"
    path.write_text("oarlock 1\ninput %x: char[?, ?]\n%y = concat %x, %x axis=0\noutput %y\n")
    assert oarlock.Executor(path).run({"x": ["oar", "é"]})["y"].tolist() == ["oar", "é", "oar", "é"]


def test_strings_may_be_in_sequences_optional_values_and_scopes():
    graph = """grow (seq(string[n]) items, string[n] x, optional(string[n]) maybe)
        => (seq(string[n]) more, optional(string[n]) again)
        { more = SequenceInsert(items, x) again = Identity(maybe) }"""
    executor, scope = oarlock.Executor(model(graph)), oarlock.Scope()
    outputs = executor.run({"items": [["a", "bcd"], []], "x": ["efghi"]})
    assert [item.tolist() for item in outputs["more"]] == [["a", "bcd"], [], ["efghi"]]
    assert outputs["again"] is None
    scope["words"] = executor.run({"items": [], "x": [], "maybe": ["j", "kl"]})["again"]
    same(scope["words"], np.array(["j", "kl"], object))
