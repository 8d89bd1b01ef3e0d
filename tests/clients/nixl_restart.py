"""A NIXL agent outlives a peer that is killed, restarted under its old name and added again.

Usage: nixl_restart.py PROBE_LIBRARY
"""

import sys
import threading
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from nixl_cu12._bindings import nixlBackendError, nixlNotFoundError, nixlRemoteDisconnectError
from nixl_side import Agent, Side, scattered_blocks, start_on
from probe import plugin_report, say

LOST_PEER = (ConnectionError, nixlBackendError, nixlNotFoundError, nixlRemoteDisconnectError)
MOMENTS = ("before any transfer", "while idle", "during writes", "during reads")


def serve(pipe: Connection, name: str, probe: str) -> None:
    """Takes part in a round of transfers each time that it is asked to."""
    side = Side(Agent(name, progress_thread=True), pipe)
    while pipe.recv():
        side.every_step()
    say(plugin_report(probe))


def round_with(side: Side) -> None:
    side.pipe.send(True)
    side.every_step()


def lose(side: Side, process: BaseProcess, moment: str) -> None:
    """Kills the peer, and removes it once a transfer has reported that."""
    operation = "READ" if moment == "during reads" else "WRITE"
    killer = threading.Timer(0.05, process.kill)
    killer.start()
    if not moment.startswith("during"):
        process.join()
    try:
        while True:
            was_dead = not process.is_alive()
            side.transfer(operation, scattered_blocks(moment), b"")
            if was_dead:
                sys.exit(f"a transfer succeeded although its peer was killed {moment}")
    except LOST_PEER as error:
        killer.join()
        process.join()
        say(f"  ok  a peer killed {moment} gives {type(error).__name__}")
    try:
        side.nixl.remove_remote_agent(side.peer)
    except nixlNotFoundError:
        pass  # NIXL has removed it already.


def main(probe: str) -> int:
    bystander, pipe = start_on(2, serve, "bystander", probe)
    agent = Agent("steady", progress_thread=False)
    healthy = Side(agent, pipe)
    round_with(healthy)

    for moment in (*MOMENTS, None):
        restarted, pipe = start_on(1, serve, "restarted", probe)
        side = Side(agent, pipe)
        if moment != MOMENTS[0]:
            round_with(side)
        if moment is not None:
            lose(side, restarted, moment)

    round_with(healthy)
    say(plugin_report(probe))
    for process, survivor in ((bystander, healthy), (restarted, side)):
        survivor.pipe.send(False)
        process.join()
    return int(bystander.exitcode != 0 or restarted.exitcode != 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
