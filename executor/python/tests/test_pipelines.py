"""Models in stages."""

import itertools
import threading

import numpy as np
import pytest
from helpers import COUNT, DIGITS, ENDLESS, THRICE, digits, model, same

import oarlock


@pytest.fixture(scope="module")
def pipeline():
    return oarlock.Pipeline(DIGITS, stages=2, micro_batches=2, sample=digits(), stage_options={1: {"threads": 1}})


def check(outputs, images):
    wanted = oarlock.Executor(DIGITS).run({"images": images})["probabilities"]
    np.testing.assert_allclose(outputs["probabilities"], wanted, atol=1e-6, strict=True)


def test_stages_give_what_a_whole_run_gives(pipeline):
    profile = oarlock.Profile()
    check(pipeline.run(digits(), profile=profile), digits()["images"])
    assert {(span.stage, span.micro_batch) for span in profile.spans()} == {(0, 0), (0, 1), (1, 0), (1, 1)}
    assert len(pipeline.stages) == len(pipeline.statistics()) == 2
    assert pipeline.stages[0].sent_bytes == pipeline.stages[1].received_bytes > 0


@pytest.mark.parametrize(
    "options", [{"stage_options": {0: {"seed": 1}}}, {"stage_options": {-1: {}}}, {"batch_axes": {"x": -1}}]
)
def test_a_bad_option_is_refused(options):
    with pytest.raises(oarlock.InputError):
        oarlock.Pipeline(COUNT, **options)


def test_a_model_that_mixes_rows_is_refused():
    mixing = model("mix (float[n, 2] x) => (float[n, 2] y) { [across] y = Softmax<axis = 0>(x) }")
    with pytest.raises(oarlock.Error, match="across"):
        oarlock.Pipeline(mixing, micro_batches=2, sample={"x": [[1, 2], [3, 4]]})


def test_a_stream_keeps_the_order_though_its_source_reuses_an_array(pipeline):
    images, reused = digits()["images"], np.empty((2, 1, 8, 8), np.float32)

    def batches():
        for start in range(4):
            reused[:] = images[start : start + 2]
            yield {"images": reused}

    for start, outputs in zip(range(4), pipeline.stream(batches()), strict=True):
        check(outputs, images[start : start + 2])


def test_an_endless_stream_is_read_only_so_far_ahead_and_can_be_closed(pipeline):
    batch, taken = digits(), itertools.count()
    stream = pipeline.stream(batch for _ in taken)
    first = next(stream)
    with pytest.raises(oarlock.InputError, match="inside its own stream"):
        pipeline.run(batch)
    stream.close()
    assert next(taken) < 20
    same(pipeline.run(batch)["probabilities"], first["probabilities"])


@pytest.mark.parametrize(("second", "kind"), [(lambda: 1 / 0, ZeroDivisionError), (dict, oarlock.InputError)])
def test_a_failure_in_the_source_comes_after_the_batches_before_it(pipeline, second, kind):
    stream = pipeline.stream(make() for make in (digits, second))
    check(next(stream), digits()["images"])
    with pytest.raises(kind):
        next(stream)


def test_a_source_that_blocks_holds_back_no_result_failure_or_cancellation():
    pipeline, over, stop = oarlock.Pipeline(COUNT), threading.Event(), oarlock.Cancellation()

    def only(batch):
        yield batch
        over.wait()

    with pytest.raises(oarlock.TimeLimitError):
        next(pipeline.stream(only(ENDLESS), timeout=0.01))
    stream = pipeline.stream(only(THRICE), cancellation=stop)
    assert next(stream)["y"] == 4
    stop.cancel()
    with pytest.raises(oarlock.CancelledError):
        next(stream)
    over.set()
