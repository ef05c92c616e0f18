"""Runs a test's body in a child process.

Triton's interpreter is chosen on import and patches Triton for good, and the stand-ins patch torch.
None of that may reach another test.
"""

import functools
import importlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

_children = {}


def _start(interpret):
    os.environ["TRITON_INTERPRET"] = "1" if interpret else "0"
    if interpret:
        importlib.import_module("lockstep.kernels.gpu.simulated.stand_in").install()


def _call(module, name, arguments):
    getattr(importlib.import_module(module), name).__wrapped__(**arguments)


def _apart(interpret, test):
    @functools.wraps(test)
    def in_child(**arguments):
        if interpret not in _children:
            spawn = multiprocessing.get_context("spawn")
            _children[interpret] = ProcessPoolExecutor(1, spawn, _start, (interpret,))
        call = _children[interpret].submit(_call, test.__module__, test.__name__, arguments)
        try:
            call.result()
        except BaseException:
            end_children()  # Ranks may be left waiting for one another.
            raise

    return in_child


interpreted = functools.partial(_apart, True)
compiled = functools.partial(_apart, False)


def end_children():
    while _children:
        _, pool = _children.popitem()
        for process in list((pool._processes or {}).values()):
            process.kill()
        pool.shutdown()
