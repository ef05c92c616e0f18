"""On a Ray worker's PYTHONPATH, makes a rank misbehave when a test asks it to.

A file in $SABOTAGE named after the rank's pid says how, once. A step with the poison token in it
ends the process.
"""

import os
import sys
import time
from pathlib import Path

POISON = 271


def install():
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

    Decoder.logits, Decoder.inputs = bad_logits, bad_inputs


if any(word.endswith("default_worker.py") for word in sys.orig_argv):
    install()
