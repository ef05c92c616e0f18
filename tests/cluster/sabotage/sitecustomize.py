"""On a Ray worker's PYTHONPATH, makes a rank misbehave when a test asks it to.

A file in $SABOTAGE named after the rank's pid says how, once. A step with the poison token in it
ends the process. $SABOTAGE_START makes every rank "hang" or "raise" as it starts.
"""

import logging
import os
import sys
import time
from pathlib import Path

POISON = 271


def install():
    from lockstep.workers.collectives import SharedMemoryGroup
    from lockstep.workers.decoder import Decoder

    order, logits, inputs = (
        Path(os.environ["SABOTAGE"], str(os.getpid())),
        Decoder.logits,
        Decoder.inputs,
    )

    def bad_logits(self, hidden):
        result = logits(self, hidden)
        if order.exists() and (how := order.read_text()):
            order.unlink()
            if how == "hang":
                time.sleep(3600)
            if how == "raise":
                raise MemoryError("as ordered")
            result.view("uint32")[0, 7] ^= 1
        return result

    def bad_inputs(self, tokens, *rest):
        if POISON in tokens:
            os._exit(1)
        return inputs(self, tokens, *rest)

    def bad_start(how):
        if os.environ.get("SABOTAGE_START") == how == "hang":
            time.sleep(3600)
        if os.environ.get("SABOTAGE_START") == how == "raise":
            os.write(1, b"from a native library\n")
            logging.getLogger("lockstep").warning("from a logger")
            raise KeyError("as ordered")

    def before(owner, name, how):
        method = getattr(owner, name)
        setattr(owner, name, lambda *arguments: bad_start(how) or method(*arguments))

    Decoder.logits, Decoder.inputs = bad_logits, bad_inputs
    before(SharedMemoryGroup, "__init__", "hang")
    before(Decoder, "__init__", "raise")


if any(word.endswith("default_worker.py") for word in sys.orig_argv):
    install()
