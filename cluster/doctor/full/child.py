"""Runs cases in a process that is replaced after any error: a CUDA error spoils it for good."""

import ctypes
import faulthandler
import gc
import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from tqdm import tqdm

from lockstep.cluster.doctor.full.case import CannotRunError, Case, Context, Result

_PR_SET_PDEATHSIG = 1


class CaseError(Exception):
    """A case raised, crashed or hung."""


def end_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    tqdm.set_lock(threading.RLock())  # Its own is a semaphore, which a killed process would leak.


@contextmanager
def _late_compilations() -> Iterator[list[str]]:
    import triton

    late: list[str] = []

    def note(src: Any, cache_hit: bool, **_: object) -> None:
        late.extend([] if cache_hit else [src.name])

    triton.knobs.compilation.listener = note
    yield late


def _serve(pipe: Connection, log: Path, rehearse: bool) -> None:
    end_with_parent()
    os.setpgrp()  # So that the processes of its ranks can be ended with it.
    with log.open("ab") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    os.environ["TRITON_INTERPRET"] = "1" if rehearse else "0"
    import torch

    if rehearse:
        from lockstep.cluster.doctor.full.rehearsal import start_rehearsal

        start_rehearsal()
    while True:
        try:
            case, context = pipe.recv()
            with _late_compilations() as late:
                for result in case.work(context):
                    pipe.send(result)
            if late:
                pipe.send(f"{len(late)} binaries were not compiled ahead: {' '.join(late)}")
            gc.collect()
            torch.cuda.empty_cache()
            pipe.send(None)
        except CannotRunError as error:
            pipe.send(error)
        except Exception:
            pipe.send(CaseError(traceback.format_exc()))
            signal.pause()


class Child:
    """What it prints, NCCL's output and the stacks of a crash or a hang included, goes to `log`."""

    def __init__(self, log: Path, patience: float) -> None:
        self._log, self._patience = log, patience
        self._process: Any = None

    def run(self, case: Case, context: Context) -> Iterator[Result]:
        """Raises `CaseError` or `CannotRunError`, after the results that came before."""
        if self._process is None:
            spawn = multiprocessing.get_context("spawn")
            self._pipe, theirs = spawn.Pipe()
            arguments = theirs, self._log, context.mode == "rehearsal"
            self._process = spawn.Process(target=_serve, args=arguments)
            self._process.start()
            theirs.close()
        try:
            self._pipe.send((case, context))
            while (result := self._receive()) is not None:
                if isinstance(result, Exception):
                    raise result
                yield result
        except (EOFError, ConnectionError):
            self._process.join(5)
            code = self._process.exitcode
            self.end()
            raise CaseError(f"its process ended with code {code}") from None
        except CaseError:
            self.end()
            raise

    def _receive(self) -> Any:
        if not self._pipe.poll(self._patience):
            os.kill(self._process.pid, signal.SIGUSR1)
            time.sleep(0.5)
            raise CaseError(
                f"it gave no result for {self._patience:g} s; --case-timeout allows more"
            )
        return self._pipe.recv()

    def end(self) -> None:
        if self._process:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
            self._process.join(10)
            self._pipe.close()
            self._process = None
