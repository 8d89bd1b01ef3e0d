"""A NIXL agent that reads and writes scattered blocks with a peer, and checks every byte."""

import ctypes
import multiprocessing
import os
import random
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from nixl_cu12 import nixl_agent, nixl_agent_config
from probe import say

REGION = 32 << 20
SLOT = 128 << 10
BLOCK_SIZES = (1, 80, 81, 4096, 8929, 65536, SLOT)
PATIENCE_SECONDS = 120

# A block's offset at the initiator, its offset at the target, and its length.
Block = tuple[int, int, int]


def scattered_blocks(seed: str) -> list[Block]:
    """Gives one block in each slot of the region, paired with the target's slots at random."""
    rng = random.Random(seed)
    slots = range(0, REGION, SLOT)
    blocks = []
    for here, there in zip(slots, rng.sample(slots, len(slots)), strict=True):
        size = rng.choice(BLOCK_SIZES)
        blocks.append((here + rng.randint(0, SLOT - size), there + rng.randint(0, SLOT - size), size))
    return blocks


def contents(name: str, step: str) -> bytes:
    """Gives what an agent's region holds before a step."""
    return random.Random(name + step).randbytes(REGION)


class Agent:
    """A NIXL agent and its registered region."""

    def __init__(self, name: str, progress_thread: bool) -> None:
        self.name = name
        self.region = bytearray(REGION)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.region))
        self.nixl = nixl_agent(name, nixl_agent_config(enable_prog_thread=progress_thread))
        self.nixl.register_memory([(self.address, REGION, 0, "")], "DRAM")


class Side:
    """An agent's part in its dealings with one peer, to which it has a pipe."""

    def __init__(self, agent: Agent, pipe: Connection) -> None:
        self.name, self.region, self.address, self.nixl = agent.name, agent.region, agent.address, agent.nixl
        self.pipe = pipe
        self.notifications: list[bytes] = []
        pipe.send((self.name, self.address, self.nixl.get_agent_metadata()))
        self.peer, self.peer_address, metadata = pipe.recv()
        self.nixl.add_remote_agent(metadata)

    def wait(self, what: str, done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not done():
            self.notifications += self.nixl.get_new_notifs().get(self.peer, [])
            if time.monotonic() > deadline:
                sys.exit(f"{self.name}: timed out waiting for {what}")
            os.sched_yield()

    def barrier(self) -> None:
        self.pipe.send(None)
        self.wait("the other agent", self.pipe.poll)
        self.pipe.recv()

    def transfer(self, operation: str, blocks: list[Block], notification: bytes) -> None:
        local = [(self.address + here, size, 0) for here, _, size in blocks]
        remote = [(self.peer_address + there, size, 0) for _, there, size in blocks]
        descriptors = [self.nixl.get_xfer_descs(side, "DRAM") for side in (local, remote)]
        handle = self.nixl.initialize_xfer(operation, *descriptors, self.peer, notification)
        try:
            self.nixl.transfer(handle)
            self.wait(operation, lambda: self.nixl.check_xfer_state(handle) != "PROC")
            if self.nixl.check_xfer_state(handle) != "DONE":
                raise ConnectionError(f"{self.name}: {operation} failed")
        finally:
            handle.release()

    def step(self, operation: str, initiator: str) -> int:
        """Plays this agent's part in one transfer, checks its whole region, and gives the payload size."""
        step = f"{operation} by {initiator}"
        blocks = scattered_blocks(step)
        self.region[:] = contents(self.name, step)
        expected = bytearray(self.region)
        initiating = self.name == initiator
        if initiating == (operation == "READ"):
            source = contents(self.peer, step)
            for here, there, size in blocks:
                to, origin = (here, there) if initiating else (there, here)
                expected[to : to + size] = source[origin : origin + size]

        self.barrier()
        if initiating:
            self.transfer(operation, blocks, step.encode())
        else:
            self.wait(f"the notification of {step}", lambda: bool(self.notifications))
            if self.notifications != [step.encode()]:
                sys.exit(f"{self.name}: {step} gave the notifications {self.notifications}")
            self.notifications.clear()
        if self.region != expected:
            sys.exit(f"{self.name}: wrong bytes after {step}")
        self.barrier()
        if not initiating:
            say(f"  ok  {step}, {len(blocks)} blocks")
        return sum(size for _, _, size in blocks)

    def every_step(self) -> int:
        """Writes and reads in both directions, and gives the payload size."""
        names = sorted((self.name, self.peer))
        return sum(self.step(operation, initiator) for operation in ("WRITE", "READ") for initiator in names)


def start_on(host: int, play: Callable[..., None], *arguments: object) -> tuple[BaseProcess, Connection]:
    """Starts a process on a host of the fabric. `play` gets its end of a pipe, and the arguments."""
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    process = spawn.Process(target=play, args=(theirs, *arguments), daemon=True)
    os.environ["EFA_SIM_HOST"] = str(host)
    process.start()
    theirs.close()
    return process, ours
