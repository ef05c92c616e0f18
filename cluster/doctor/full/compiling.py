"""Compiles what the cases will launch on all cores, into Triton's cache, the first case's first."""

import multiprocessing
import os
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import replace

from lockstep.cluster.doctor.full.case import CannotRunError, Case, Context, Result
from lockstep.cluster.doctor.full.child import end_with_parent
from lockstep.cluster.doctor.full.rehearsal import start_dry_run
from lockstep.kernels import host
from lockstep.kernels.checks.findings import Finding
from lockstep.kernels.gpu.simulated.dry_run import Binary, Chip, recording

_MOST_PROCESSES = 16  # Each has a torch of its own.
_TENSOR_COLUMNS = 512


def _start(chip: Chip) -> None:
    end_with_parent()
    os.setpgrp()  # Ctrl-C is for the parent.
    os.nice(5)
    start_dry_run(chip)


def binaries_of(case: Case, context: Context) -> dict[str, Binary]:
    """For a process in which a dry run has been started."""
    with recording() as found:
        try:
            for _ in case.work(replace(context, mode="dry")):
                pass
        except CannotRunError:
            return {}
    return found


def _processor_seconds() -> float:
    """Those of ptxas included."""
    return time.process_time() + sum(os.times()[2:4])


def _list(case: Case, context: Context) -> tuple[dict[str, Binary], float]:
    start = _processor_seconds()
    return binaries_of(case, context), _processor_seconds() - start


def _compile(binary: Binary, chip: Chip) -> tuple[list[str], float]:
    start = _processor_seconds()
    compiled, warnings = binary.compile()
    if (shared := compiled.metadata.shared) > chip.shared_memory:
        raise ValueError(f"{binary} needs {shared} bytes of shared memory, of {chip.shared_memory}")
    if (columns := compiled.metadata.tmem_size or 0) > _TENSOR_COLUMNS:
        raise ValueError(f"{binary} needs {columns} columns of tensor memory, of {_TENSOR_COLUMNS}")
    return [f"{binary}: {warning}" for warning in warnings], _processor_seconds() - start


class Compiler:
    def __init__(self, chip: Chip, cases: Sequence[Case], context: Context) -> None:
        count, spawn = min(host.cores(), _MOST_PROCESSES), multiprocessing.get_context("spawn")
        self._chip, self._pool = chip, ProcessPoolExecutor(count, spawn, _start, (chip,))
        self._listings = {case.name: self._pool.submit(_list, case, context) for case in cases}
        self._compiled: dict[str, Future[tuple[list[str], float]]] = {}
        self._reported: set[str] = set()
        self._lock = threading.Lock()
        threading.Thread(target=self._submit_all, daemon=True).start()

    def _submit(self, binaries: dict[str, Binary]) -> None:
        with self._lock:
            for key in binaries.keys() - self._compiled.keys():
                self._compiled[key] = self._pool.submit(_compile, binaries[key], self._chip)

    def _submit_all(self) -> None:
        for listing in self._listings.values():
            try:
                self._submit(listing.result()[0])
            except Exception:  # `wait` meets the same error, and reports it.
                continue

    def wait(self, case: Case, patience: float) -> Iterator[Result]:
        """Until the case's binaries are in the cache. It raises what the compiler raised."""
        binaries, listing_seconds = self._listings[case.name].result(patience)
        self._submit(binaries)
        new, seconds = binaries.keys() - self._reported, 0.0
        for key in binaries:
            warnings, taken = self._compiled[key].result(patience)
            if key in new:
                seconds += taken
                yield from warnings
        self._reported |= new
        if binaries:
            detail = f"{len(binaries)} binaries; finding them took {listing_seconds:.0f} s of one "
            detail += f"core, and compiling the {len(new)} new ones {seconds:.0f} s"
            yield Finding(f"compiled for sm{self._chip.architecture}", True, detail)

    def end(self) -> None:
        for process in list((self._pool._processes or {}).values()):
            process.kill()
        self._pool.shutdown(cancel_futures=True)
