"""A Dask scheduler, two workers and this client, a host each, shuffle an array over UCXX.

Usage: dask_check.py PROBE_LIBRARY
"""

import os
import random
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import cloudpickle
import probe
from distributed import Client, wait

WORKERS = ("host2", "host3")
BLOCK_SIZES = (1, 100, 9000, 1 << 20, 16 << 20)
PATIENCE_SECONDS = 300


def block(seed: int, size: int) -> bytes:
    return random.Random(seed).randbytes(size)


def start(stack: ExitStack, host: int, *words: str) -> subprocess.Popen[bytes]:
    """Starts a `dask` command on a host of the fabric."""
    environment = os.environ | {"EFA_SIM_HOST": str(host), "DASK_LOGGING__DISTRIBUTED": "warning"}
    options = ("--protocol", "ucx", "--host", "127.0.0.1", "--no-dashboard")
    process = subprocess.Popen([sys.executable, "-m", "dask", *words, *options], env=environment)
    stack.enter_context(process)
    stack.callback(process.kill)
    return process


def shuffle(client: Client) -> int:
    """Moves blocks from each worker to the other and on to this client. Gives the bytes of the large ones."""
    moved = 0
    for seed, (source, sink) in enumerate((WORKERS, WORKERS[::-1])):
        for size in BLOCK_SIZES:
            made = client.submit(block, seed, size, workers=[source])
            wait(made, timeout=PATIENCE_SECONDS)
            turned = client.submit(lambda data: data[::-1], made, workers=[sink])
            if turned.result(PATIENCE_SECONDS) != block(seed, size)[::-1]:
                sys.exit(f"wrong bytes in a block of {size} from {source}")
            moved += 2 * size * (size >= 1 << 20)
        probe.say(f"  ok  blocks from {source} to {sink}")
    return moved


def main(library: str) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    cloudpickle.register_pickle_by_value(probe)
    with ExitStack() as stack:
        meeting = str(Path(stack.enter_context(tempfile.TemporaryDirectory()), "scheduler.json"))
        processes = [start(stack, 1, "scheduler", "--port", "0", "--scheduler-file", meeting)]
        for name in WORKERS:
            options = ("--scheduler-file", meeting, "--name", name, "--nthreads", "1", "--no-nanny")
            processes.append(start(stack, int(name[-1]), "worker", *options))
        client = Client(scheduler_file=meeting, timeout=PATIENCE_SECONDS)
        client.wait_for_workers(len(WORKERS), timeout=PATIENCE_SECONDS)
        probe.say(f"shuffled bytes: {shuffle(client)}")

        reports = [probe.plugin_report(library), client.run_on_scheduler(probe.plugin_report, library)]
        probe.say("\n".join([*reports, *client.run(probe.plugin_report, library).values()]))
        client.shutdown()
        for process in processes:
            if process.wait(PATIENCE_SECONDS) != 0:
                sys.exit(f"{process.args!r} ended with {process.returncode}")


if __name__ == "__main__":
    main(sys.argv[1])
