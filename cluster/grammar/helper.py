"""The helpers' side: a nursery process loads the tokenizer, and forks a helper for each job.

Counted limits decide what a grammar may do. The limits on time and memory here are backstops, far
beyond them, for work that llguidance does not count or cannot break off.
"""

import os
import resource
import signal
import socket
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from llguidance.gbnf_to_lark import gbnf_to_lark
from msgspec import msgpack

from lockstep.cluster.grammar import cost
from lockstep.cluster.grammar.matchers import Language, Matchers, reason, too_much_work
from lockstep.cluster.grammar.messages import Job, Lexicon, Result, Round
from lockstep.cluster.grammar.processes import CPU_SECONDS, MEMORY_BYTES
from lockstep.scheduler.constraint import USUAL_GRAMMAR_WORK

_STACK_BYTES = 1 << 20  # Fixed, so that what is too deep does not depend on the host's ulimit.
_IDLE_SECONDS = 60.0


class _Helper:
    def __init__(self, lexicon: Lexicon | None, tokenizer: Any) -> None:
        self._lexicon, self._tokenizer = lexicon, tokenizer
        self._scale = max(1, lexicon.most_work / USUAL_GRAMMAR_WORK) if lexicon else 1

    def _wind_up(self) -> None:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS * self._scale)

    def _language(self, grammar: str) -> Language:
        assert self._lexicon
        return Language(grammar, self._lexicon, self._tokenizer, self._wind_up)

    def _try(self, grammar: str) -> Result:
        language = self._language(grammar)
        if cost.work_for_one_byte(grammar) > language.lexicon.most_work_for_a_token:
            cause = "a regular expression has too many optional or nested parts in a row"
            return Result(error=f"{too_much_work(language.lexicon.most_work)}: {cause}")
        try:
            language.start()
        except ValueError as error:
            return Result(error=language.explain(error))
        return Result(may_overlap=language.may_overlap())

    def _translate(self, gbnf: str) -> Result:
        try:
            cost.check_gbnf(gbnf)
            return Result(gbnf_to_lark(gbnf))
        except Exception as error:  # The reader of GBNF raises plain exceptions.
            return Result(error=reason(error))

    def _serve(self, owner: Connection) -> None:
        job = msgpack.decode(owner.recv_bytes(), type=Job)
        self._wind_up()
        if job.kind != "follow":
            result = self._try(job.grammar) if job.kind == "try" else self._translate(job.grammar)
            owner.send_bytes(msgpack.encode(result))
            return
        matchers = Matchers(self._language(job.grammar))
        while owner.poll(_IDLE_SECONDS):
            round = msgpack.decode(owner.recv_bytes(), type=Round)
            self._wind_up()
            owner.send_bytes(msgpack.encode(matchers.run(round)))

    def run(self, owner: Connection) -> NoReturn:
        def serve() -> None:
            try:
                self._serve(owner)
            except MemoryError:
                os.abort()  # as Rust does

        try:
            os.nice(5)  # The ranks come first.
            memory = int(MEMORY_BYTES * self._scale)
            for limit, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, memory)):
                with suppress(ValueError):  # It is lower already.
                    resource.setrlimit(limit, (most, most))
            threading.stack_size(_STACK_BYTES)
            (thread := threading.Thread(target=serve)).start()
            thread.join()
        finally:
            os._exit(0)


def _end(pid: int) -> int:
    os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _has_ended(pid: int) -> bool:
    return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


def _nurse(control: socket.socket, helper: _Helper) -> None:
    """A message with a socket asks for a helper's pid; one with a pid, for its end and status."""
    pids: set[int] = set()
    control.settimeout(_IDLE_SECONDS)
    try:
        while True:
            try:
                message, sockets, _, _ = socket.recv_fds(control, 32, 1)
            except TimeoutError:
                if all(map(_has_ended, pids)):
                    return
                continue
            if not message:
                return
            if sockets:
                if (reply := os.fork()) == 0:
                    control.close()
                    helper.run(Connection(sockets[0]))
                os.close(sockets[0])
                pids.add(reply)
            else:
                pids.remove(int(message))
                reply = _end(int(message))
            control.send(b"%d" % reply)
    finally:
        for pid in pids:
            _end(pid)


def main() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If the owner ignores it, statuses are lost.
    lexicon, result = msgpack.decode(sys.stdin.buffer.read(), type=Lexicon | None), Result()
    try:
        tokenizer = lexicon.tokenizer() if lexicon else None
    except ValueError as error:
        result.error = f"llguidance cannot read this model's tokenizer: {error!s:.300}"
    control = socket.socket(fileno=int(sys.argv[1]))
    control.send(msgpack.encode(result))
    if result.error is None:
        _nurse(control, _Helper(lexicon, tokenizer))


if __name__ == "__main__":
    main()
