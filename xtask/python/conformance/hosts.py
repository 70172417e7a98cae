"""Runs a pipeline on two hosts over TCP, and breaks it: each fault must end the job, with a message and no output.

The hosts are two network namespaces that a virtual cable joins. The script first moves into namespaces of its own, so
it needs no privileges, reaches no other network, and leaves no process behind.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from shared.common import Check, CheckError, oarlock, tally

NEAR, FAR = "10.77.0.1", "10.77.0.2"
NETWORK = "10.77.0.0/24"
ON_FAR_HOST = ["ip", "netns", "exec", "far"]
PATIENCE_SECONDS = 8
# With these, mpirun notices a lost host before the ranks do. Otherwise it outlives them, until TCP gives up.
KEEPALIVE = {"oob_tcp_keepalive_time": "1", "oob_tcp_keepalive_intvl": "1", "oob_tcp_keepalive_probes": "3"}
# How long a job may take to end, and all its ranks with it.
MOST_SECONDS = 40
WIDTH, LAYERS, ROWS = 512, 8, 32768
# A job is broken once the far host has been sent this much, which is a few hundredths of all.
UNDER_WAY_BYTES = 2 << 20


def shell(*command: str) -> None:
    subprocess.run(command, check=True)


def make_hosts(folder: Path) -> None:
    """This process's own network is the near host's."""
    shell("mount", "-t", "tmpfs", "none", "/run")
    shell("ip", "netns", "add", "far")
    shell("ip", "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", "far")
    for host, address in (([], NEAR), (ON_FAR_HOST, FAR)):
        shell(*host, "ip", "address", "add", f"{address}/24", "dev", "cable")
        shell(*host, "ip", "link", "set", "lo", "up")
        shell(*host, "ip", "link", "set", "cable", "up")
    # What mpirun calls in place of ssh, with the host and then the command.
    agent = folder / "agent"
    agent.write_text(f'#!/bin/sh\nshift\nexec {" ".join(ON_FAR_HOST)} unshare --uts sh -c "hostname far; $*"\n')
    agent.chmod(0o755)


def make_model(folder: Path) -> None:
    random = np.random.default_rng(0)
    nodes, weights = [], []
    for layer in range(LAYERS):
        matrix = random.standard_normal((WIDTH, WIDTH), dtype=np.float32) / np.float32(WIDTH**0.5)
        weights.append(numpy_helper.from_array(matrix, f"w{layer}"))
        nodes.append(helper.make_node("MatMul", [f"x{layer}", f"w{layer}"], [f"x{layer + 1}"]))
    ends = [helper.make_tensor_value_info(f"x{end}", onnx.TensorProto.FLOAT, ["rows", WIDTH]) for end in (0, LAYERS)]
    graph = helper.make_graph(nodes, "chain", ends[:1], ends[1:], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)]), folder / "model.onnx")
    np.savez(folder / "inputs.npz", x0=random.standard_normal((ROWS, WIDTH), dtype=np.float32))


def run_flags(folder: Path, outputs: Path) -> list[str]:
    return ["run", f"{folder}/model.onnx", "--inputs", f"{folder}/inputs.npz", "--outputs", str(outputs)]


def start_job(folder: Path, outputs: Path, keepalive: dict[str, str]) -> subprocess.Popen[bytes]:
    settings = keepalive | {"plm_rsh_agent": str(folder / "agent"), "pml": "ob1", "btl": "self,tcp"}
    settings |= {"btl_tcp_if_include": NETWORK, "oob_tcp_if_include": NETWORK}
    launch = ["mpirun", "--allow-run-as-root", "--bind-to", "none", "--host", f"{NEAR},{FAR}"]
    launch += ["-x", f"OARLOCK_MPI_PATIENCE={PATIENCE_SECONDS}"]
    launch += [word for name, value in settings.items() for word in ("--mca", name, value)]
    stages = ["--transport", "mpi", "--micro-batches", "128", "--threads", "1"]
    with (folder / "log").open("wb") as log:
        command = [*launch, os.environ["OARLOCK"], *run_flags(folder, outputs), *stages]
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def sent_bytes() -> int:
    line = next(line for line in Path("/proc/net/dev").read_text().splitlines() if "cable:" in line)
    return int(line.partition(":")[2].split()[8])


def ranks() -> dict[int, int]:
    """The process of each rank that still runs."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        try:
            variables = dict(entry.partition(b"=")[::2] for entry in (process / "environ").read_bytes().split(b"\0"))
        except OSError:
            continue
        if b"OMPI_COMM_WORLD_RANK" in variables:
            found[int(variables[b"OMPI_COMM_WORLD_RANK"])] = int(process.name)
    return found


def wait_until(holds: Callable[[], bool], what: str, seconds: float = MOST_SECONDS) -> None:
    end = time.monotonic() + seconds
    while not holds():
        if time.monotonic() > end:
            raise CheckError(f"{what} within {seconds} s")
        time.sleep(0.01)


def whole_run(folder: Path) -> str:
    alone = oarlock(*run_flags(folder, folder / "alone.npz"))
    before = sent_bytes()
    job = start_job(folder, folder / "shared.npz", KEEPALIVE)
    wait_until(lambda: job.poll() is not None, "the job did not end", 10 * MOST_SECONDS)
    if alone.returncode or job.returncode:
        raise CheckError(alone.stderr + (folder / "log").read_text())
    got, wanted = (np.load(folder / name)[f"x{LAYERS}"] for name in ("shared.npz", "alone.npz"))
    if not np.array_equal(got, wanted):
        raise CheckError("the results are not those of one process")
    if (crossed := sent_bytes() - before) < wanted.nbytes:
        raise CheckError(f"only {crossed} bytes went over the cable")
    return f"the bits of one process, with {crossed >> 20} MiB sent over TCP"


def broken_run(folder: Path, fault: Callable[[], None], message: str, keepalive: dict[str, str] = KEEPALIVE) -> str:
    outputs = Path(tempfile.mkdtemp(dir=folder))
    before = sent_bytes()
    job = start_job(folder, outputs / "outputs.npz", keepalive)
    try:
        wait_until(lambda: sent_bytes() > before + UNDER_WAY_BYTES, "the job did not get under way")
        fault()
        broken = time.monotonic()
        wait_until(lambda: not ranks(), "not every rank ended")
        if keepalive:
            wait_until(lambda: job.poll() is not None, "mpirun did not end")
    finally:
        job.kill()
        for process in ranks().values():
            os.kill(process, signal.SIGKILL)
        shell(*ON_FAR_HOST, "ip", "link", "set", "cable", "up")
    log = (folder / "log").read_text()
    if job.returncode == 0 or message not in log:
        raise CheckError(f"the job ended with status {job.returncode}, and said: {log}")
    if left := list(outputs.iterdir()):
        raise CheckError(f"the job left {left}")
    return f"ended after {time.monotonic() - broken:.1f} s"


def checks(folder: Path) -> list[Check]:
    def signal_rank(rank: int, number: signal.Signals) -> Callable[[], None]:
        return lambda: os.kill(ranks()[rank], number)

    cut = partial(shell, *ON_FAR_HOST, "ip", "link", "set", "cable", "down")
    faults: dict[str, tuple[Any, ...]] = {
        "rank 1 is killed": (signal_rank(1, signal.SIGKILL), "rank 1"),
        "rank 1 is stopped": (signal_rank(1, signal.SIGSTOP), "rank 1 has given no sign of life"),
        "rank 0 is stopped": (signal_rank(0, signal.SIGSTOP), "rank 0 has given no sign of life"),
        "the link is cut": (cut, "lost communication"),
        "the link is cut, and only the ranks notice": (cut, "rank 1 has given no sign of life", {}),
    }
    broken: list[Check] = [(name, partial(broken_run, folder, *fault)) for name, fault in faults.items()]
    return [("a whole run", partial(whole_run, folder)), *broken]


def main() -> int:
    if os.getpid() != 1:
        apart = ["--user", "--map-root-user", "--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
        return subprocess.run(["unshare", *apart, sys.executable, __file__], check=False).returncode
    with tempfile.TemporaryDirectory() as folder:
        make_hosts(Path(folder))
        make_model(Path(folder))
        return tally("hosts", checks(Path(folder)))


if __name__ == "__main__":
    sys.exit(main())
