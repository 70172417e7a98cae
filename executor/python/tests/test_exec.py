"""`oarlock exec`, as the package starts it."""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from helpers import DIGITS

import oarlock

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the command is there only on Linux")

EXEC = [sys.executable, "-m", "oarlock", "exec", "--"]
NOTE = "made no session on Oarlock"


def execute(*command, **options):
    return subprocess.run([*EXEC, *command], capture_output=True, text=True, timeout=120, check=False, **options)


def test_a_spawned_worker_is_switched_though_the_package_is_not_on_its_path(tmp_path):
    program = f"""
        import multiprocessing

        def work():
            from onnxruntime import InferenceSession
            print(type(InferenceSession({str(DIGITS)!r})).__module__)

        if __name__ == "__main__":
            multiprocessing.get_context("spawn").Process(target=work).start()
    """
    (tmp_path / "main.py").write_text(textwrap.dedent(program))
    only_first = 'PYTHONPATH="${PYTHONPATH%%:*}" exec "$@"'
    done = execute("sh", "-c", only_first, "sh", sys.executable, tmp_path / "main.py")
    assert (done.stdout, done.stderr) == ("oarlock.onnxruntime._session\n", "")


def test_asking_for_the_version_first_switches_too():
    program = (
        "import importlib.metadata as m; v = m.version('onnxruntime'); import onnxruntime as o; print(v, o.__name__)"
    )
    assert execute(sys.executable, "-c", program).stdout == "1.32.0 oarlock.onnxruntime\n"


def test_a_python_that_does_not_use_it_is_left_alone_and_the_command_says_so(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('customised')")
    path = os.pathsep.join([str(tmp_path), str(Path(oarlock.__file__).parents[1])])
    program = "import sys; print('numpy' in sys.modules); sys.exit(7)"
    done = execute(sys.executable, "-c", program, env=os.environ | {"PYTHONPATH": path})
    assert done.returncode == 7 and done.stdout.split() == ["customised", "customised", "False"] and NOTE in done.stderr


def test_a_signal_reaches_the_program_and_its_end_is_reported():
    program = "import time; print('ready', flush=True); time.sleep(100)"
    with subprocess.Popen([*EXEC, sys.executable, "-c", program], stdout=subprocess.PIPE) as command:
        assert command.stdout.readline() == b"ready\n"
        command.terminate()
        assert command.wait(60) == 128 + signal.SIGTERM


def test_a_program_that_is_not_there_is_a_failure():
    done = execute("no-such-program")
    assert done.returncode == 1 and 'cannot start "no-such-program"' in done.stderr


def test_the_c_library_is_preloaded_and_lies_where_genai_looks_after_install():
    program = """
        import ctypes, glob, importlib.util, os
        (folder,) = importlib.util.find_spec("onnxruntime").submodule_search_locations
        (library,) = glob.glob(folder + "/capi/libonnxruntime.so*")
        assert os.path.samefile(library, os.environ["ORT_DYLIB_PATH"])
        get_base = ctypes.CDLL(None).OrtGetApiBase
        get_base.restype = ctypes.POINTER(ctypes.CFUNCTYPE(ctypes.c_char_p))
        print(get_base()[1]().decode())
    """
    installed = "import oarlock.onnxruntime; oarlock.onnxruntime.install()"
    for start in ("", installed):
        done = execute(sys.executable, "-c", start + textwrap.dedent(program))
        assert done.stdout == f"1.32.0-oarlock.{oarlock.__version__}\n", done.stderr
