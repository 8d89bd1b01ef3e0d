"""Two NIXL agents on two hosts write and read each other's memory."""

import argparse
import sys
from multiprocessing.connection import Connection

from nixl_side import Agent, Side, start_on
from probe import plugin_report, say


def play(pipe: Connection, name: str, progress_thread: bool, probe: str) -> None:
    side = Side(Agent(name, progress_thread), pipe)
    payload = side.every_step()
    if name == "first":
        say(f"payload bytes: {payload}")
    say(plugin_report(probe))
    side.barrier()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("probe", help="the shared library built from probe.c")
    parser.add_argument("--progress-thread", action="store_true")
    arguments = parser.parse_args()

    second, pipe = start_on(1, play, "second", arguments.progress_thread, arguments.probe)
    play(pipe, "first", arguments.progress_thread, arguments.probe)
    second.join()
    return int(second.exitcode != 0)


if __name__ == "__main__":
    sys.exit(main())
