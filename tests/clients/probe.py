"""What a job tells run.sh, such as the plugin's counters from the library built from probe.c."""

import ctypes
import os


def say(line: str) -> None:
    """Writes a line in one piece, since the job's processes share their output."""
    os.write(1, f"{line}\n".encode())


def plugin_report(library: str) -> str:
    """Gives the line by which run.sh knows that this process used the plugin."""
    probe = ctypes.CDLL(library)
    probe.srd_counter.restype = ctypes.c_long
    return f"plugin WQEs: {probe.srd_counter(b'wqes')}"
