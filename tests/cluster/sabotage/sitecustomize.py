"""On a Ray worker's PYTHONPATH, makes a rank or a driver misbehave when a test asks it to.

A file in $SABOTAGE named after its pid says how, once: "hang", "raise" or "flip a bit". One named
after its host makes it flip a bit in every step, and one named HOST.PID spoils its
partial sums. A step with the poison token in it ends the rank. $SABOTAGE_START makes every rank
"hang" or "raise" as it starts, and a file named "ray" makes the next private Ray time out.
"""

import logging
import os
import socket
import sys
import time
from pathlib import Path

POISON = 271


def ordered(name):
    """What the file says, which is then removed."""
    order = Path(os.environ["SABOTAGE"], name)
    if how := order.exists() and order.read_text():
        order.unlink()
    return how


def misbehave(how):
    if how == "hang":
        time.sleep(3600)
    if how == "raise":
        raise MemoryError("as ordered")
    return how


def before(owner, name, call):
    method = getattr(owner, name)

    def replacement(*arguments, **options):
        call(*arguments)
        return method(*arguments, **options)

    setattr(owner, name, replacement)


def install():
    from lockstep.cluster.replica.driver import Driver
    from lockstep.kernels.cpu.backend import CpuBackend
    from lockstep.workers.collectives import SharedMemoryGroup
    from lockstep.workers.model.decoder import Decoder

    logits, start = Decoder.logits, os.environ.get("SABOTAGE_START")
    bad_host = Path(os.environ["SABOTAGE"], socket.gethostname())
    matmul, bad_adder = CpuBackend.exact_matmul, bad_host.with_suffix(f".{os.getpid()}")

    def bad_logits(self, hidden):
        result = logits(self, hidden)
        if misbehave(ordered(str(os.getpid()))) or bad_host.exists():
            result.view("uint32")[0, 7] ^= 1
        return result

    def bad_sums(*arguments):
        sums = matmul(*arguments)
        sums[:, 3] += bad_adder.exists() << 16
        return sums

    def bad_start(*_):
        os.write(1, b"from a native library\n")
        logging.getLogger("lockstep").warning("from a logger")
        raise KeyError("as ordered")

    Decoder.logits, CpuBackend.exact_matmul = bad_logits, bad_sums
    before(Decoder, "inputs", lambda _, tokens, *rest: POISON in tokens and os._exit(1))
    before(Driver, "step", lambda _: misbehave(ordered(str(os.getpid()))))
    if start == "hang":
        before(SharedMemoryGroup, "__init__", lambda *_: misbehave("hang"))
    if start == "raise":
        before(Decoder, "__init__", bad_start)


def time_out(**_):
    raise Exception("The current node timed out during startup.")


if any(word.endswith("default_worker.py") for word in sys.orig_argv):
    install()
elif any(word.endswith(".keeper") for word in sys.orig_argv) and ordered("ray"):
    sys.modules["ray"] = sys.modules["ray._private.node"] = stand_in = type(sys)("ray")
    stand_in.init, stand_in.Node = time_out, type("Node", (), {})
