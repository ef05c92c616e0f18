"""A driver's side of its exchange with the engine. Whatever goes wrong, the engine is told."""

import traceback
from collections.abc import Callable, Iterable

from lockstep.cluster.replica.driver import Driver
from lockstep.cluster.replica.wire import Command, Fault, Faulted, Load, Report


class Reporter:
    def __init__(self, driver: Driver, host: str, send: Callable[[Report], object]) -> None:
        self._driver, self._host, self._send = driver, host, send
        self._sent, self._load = 0, Load()

    def turn(self, commands: Iterable[Command]) -> bool:
        """Apply the commands, run a step and report it. After a fault it returns `False`."""
        try:
            for command in commands:
                self._driver.apply(command)
            self._report(self._driver.step())
            return True
        except Faulted as faulted:
            fault = faulted.fault
        except SystemExit:  # The process is being ended, which the engine will notice.
            raise
        except BaseException as error:  # A panic in a Rust extension is no `Exception`.
            message = f"the driver on {self._host} failed: {type(error).__name__}: {error}"
            fault = Fault("failed", message, traceback=traceback.format_exc())
        self._report(Report([], self._load, fault))
        return False

    def announce(self, allowance: float) -> None:
        """Say that a large step begins, so that the engine does not take the silence for a hang."""
        self._report(Report([], self._load, allowance=allowance))

    def _report(self, report: Report) -> None:
        report.number, self._load = self._sent, report.load
        self._send(report)
        self._sent += 1
