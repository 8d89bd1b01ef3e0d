"""Reads the plugin's counters through the library built from probe.c."""

import ctypes


def plugin_report(library: str) -> str:
    """Gives the line by which run.sh knows that this process used the plugin."""
    probe = ctypes.CDLL(library)
    probe.srd_counter.restype = ctypes.c_long
    return f"plugin WQEs: {probe.srd_counter(b'wqes')}"
