"""A link between two new TAP devices, near and far: `slow_link.py BITS_PER_SECOND SECONDS`.

Each way has that rate and that delay. It stands in for netem, which not every kernel has.
"""

import fcntl
import os
import select
import struct
import sys
import time
from collections import deque
from contextlib import suppress

TUNSETIFF, TAP_WITHOUT_HEADERS = 0x400454CA, 0x1002


def tap(name):
    descriptor = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(descriptor, TUNSETIFF, struct.pack("16sH", name.encode(), TAP_WITHOUT_HEADERS))
    return descriptor


def carry(rate, delay):
    near, far = tap("near"), tap("far")
    print("ready", flush=True)
    other, under_way = {near: far, far: near}, {near: deque(), far: deque()}
    free_at = dict.fromkeys(other, 0.0)
    while True:
        due = [frames[0][0] for frames in under_way.values() if frames]
        wait = max(0.0, min(due) - time.monotonic()) if due else None
        for end in select.select(other, [], [], wait)[0]:
            with suppress(BlockingIOError):
                while frame := os.read(end, 1 << 16):
                    free_at[end] = max(free_at[end], time.monotonic()) + 8 * len(frame) / rate
                    under_way[end].append((free_at[end] + delay, frame))
        for end, frames in under_way.items():
            while frames and frames[0][0] <= time.monotonic():
                with suppress(OSError):  # The other end is not up yet.
                    os.write(other[end], frames.popleft()[1])


if __name__ == "__main__":
    carry(*map(float, sys.argv[1:]))
