"""A NIXL agent that keeps the built-in srd deals with one that has no plugin, and one that has only the plugin.

Usage: nixl_rollout.py PROBE_LIBRARY
"""

import ctypes
import os
import sys
from multiprocessing.connection import Connection
from pathlib import Path

import nixl_cu12
from nixl_side import Agent, Side, start_on
from probe import plugin_report, say

# An agent also connects to itself. A transfer has 256 blocks.
FEW_ENTRIES = 32


def use_the_machines_rdma_core() -> None:
    """Under a recent rdma-core, the wheel's built-in srd finds no device through the wheel's own libibverbs."""
    bundled = next((Path(nixl_cu12.__path__[0]).parent / "nixl_cu12.libs").glob("libibverbs-*"))
    ctypes.CDLL(str(bundled))
    ctypes.CDLL("libefa.so.1")
    ctypes.CDLL("libefa.so.1", ctypes.RTLD_GLOBAL)


def play(pipe: Connection, name: str, probe: str) -> None:
    if name == "old":
        use_the_machines_rdma_core()
    side = Side(Agent(name, False), pipe)
    side.every_step()
    say(plugin_report(probe))
    side.barrier()


def main() -> int:
    probe, preloaded = sys.argv[1], os.environ["LD_PRELOAD"]
    new, new_pipe = start_on(2, play, "new", probe)
    os.environ["LD_PRELOAD"] = ":".join(name for name in preloaded.split(":") if "libuct_srd" not in name)
    old, old_pipe = start_on(1, play, "old", probe)
    os.environ.update(EFA_SIM_HOST="0", UCX_SRD_BUILTIN="keep")

    agent, payload = Agent("both", False), 0
    for pipe in (old_pipe, new_pipe):
        if int(plugin_report(probe).split()[-1]) > FEW_ENTRIES:
            sys.exit("the plugin sent to a peer that does not have it")
        side = Side(agent, pipe)
        payload += side.every_step()
        side.barrier()
    say(f"payload bytes: {payload}\n{plugin_report(probe)}")
    old.join()
    new.join()
    return int((old.exitcode, new.exitcode) != (0, 0))


if __name__ == "__main__":
    sys.exit(main())
