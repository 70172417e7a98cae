"""Threads, signals, forks and the interpreter's exit. What could hang runs in a process of its own."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import DIGITS, digits, python, same

import oarlock

needs_unix = pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs Unix's signals and fork")


def test_threads_share_an_executor():
    executor, images = oarlock.Executor(DIGITS, threads=2), digits()["images"]

    def run(turn):
        return executor.run({"images": images[: 1 + turn % 5]})["probabilities"]

    with ThreadPoolExecutor(4) as pool:
        for turn, result in enumerate(list(pool.map(run, range(60)))):
            same(result, run(turn))


@pytest.mark.skipif(not Path("/proc/self/task").is_dir(), reason="it counts threads as Linux shows them")
def test_executors_that_share_a_pool_start_no_threads():
    program = """
        import os, oarlock
        from helpers import DIGITS, digits, same
        inputs = {"images": digits()["images"]}
        wanted = oarlock.Executor(DIGITS, threads=1).run(inputs)["probabilities"]
        before = len(os.listdir("/proc/self/task"))
        pool = oarlock.ThreadPool(3)
        executors = [oarlock.Executor(DIGITS, threads=pool) for _ in range(4)]
        for executor in executors:
            same(executor.run(inputs)["probabilities"], wanted)
        print(pool.threads, len(os.listdir("/proc/self/task")) - before)
    """
    assert python(program).split() == ["3", "2"]


def test_python_goes_on_during_a_run_and_can_cancel_it():
    program = """
        import threading, oarlock
        from helpers import COUNT, ENDLESS
        executor, stop = oarlock.Executor(COUNT), oarlock.Cancellation()

        def cancel_once_it_runs():
            while not executor.statistics().plan_misses:
                pass
            stop.cancel()

        threading.Thread(target=cancel_once_it_runs).start()
        try:
            executor.run(ENDLESS, cancellation=stop)
        except oarlock.CancelledError as error:
            print(error)
    """
    assert python(program) == "the run was cancelled"


@needs_unix
def test_ctrl_c_interrupts_every_kind_of_run():
    program = """
        import os, signal, threading, oarlock, oarlock.onnxruntime as ort
        from helpers import COUNT, ENDLESS, THRICE
        signal.signal(signal.SIGINT, signal.default_int_handler)
        executor, pipeline, session = oarlock.Executor(COUNT), oarlock.Pipeline(COUNT), ort.InferenceSession(COUNT)
        for run in (
            lambda inputs: executor.run(inputs)["y"],
            lambda inputs: pipeline.run(inputs)["y"],
            lambda inputs: list(pipeline.stream([inputs]))[0]["y"],
            lambda inputs: session.run(None, inputs)[0],
        ):
            try:
                threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
                run(ENDLESS)
            except KeyboardInterrupt:
                print(run(THRICE))
    """
    assert python(program).split() == ["[4.]"] * 4


@needs_unix
def test_a_forked_worker_and_its_own_child_run_and_drop_what_they_inherit():
    program = """
        import multiprocessing, oarlock, oarlock.onnxruntime as ort
        from helpers import DIGITS, digits, same
        inputs = {"images": digits()["images"][:2]}
        pool = oarlock.ThreadPool(2)
        models = [
            oarlock.Executor(DIGITS, threads=2),
            oarlock.Executor(DIGITS, threads=pool),
            oarlock.Executor(DIGITS, threads=pool),
            oarlock.Executor(DIGITS, device="sim"),
            oarlock.Pipeline(DIGITS, stages=2, micro_batches=2, sample=inputs),
        ]
        session, unused = ort.InferenceSession(DIGITS), [oarlock.Executor(DIGITS, threads=2)]

        def run_all():
            return [model.run(inputs)["probabilities"] for model in models] + session.run(None, inputs)

        def work(depth):
            if multiprocessing.parent_process():
                unused.clear()
            same(run_all(), wanted)
            if depth:
                worker = multiprocessing.get_context("fork").Process(target=work, args=[depth - 1])
                worker.start()
                worker.join()
                assert worker.exitcode == 0

        wanted = run_all()
        for depth in (2, 0):
            work(depth)
    """
    python(program)


@needs_unix
def test_a_fork_in_the_middle_of_a_run_and_an_exit_there_do_not_hang():
    program = """
        import itertools, os, threading, oarlock
        from helpers import COUNT, ENDLESS, THRICE
        executor = oarlock.Executor(COUNT, threads=2, memory_limit="1MiB")
        threading.Thread(target=executor.run, args=[ENDLESS], daemon=True).start()
        while not executor.statistics().plan_misses:
            pass
        if os.fork():
            os.wait()
        print(executor.run(THRICE)["y"])
        stream = oarlock.Pipeline(COUNT).stream(itertools.repeat(THRICE))
        next(stream)
    """
    assert python(program).split() == ["[4.]"] * 2
