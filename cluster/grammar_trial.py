"""Tries a grammar in a helper process, before an engine or a driver compiles it.

llguidance recurses, so a long chain of rules or references overflows its stack and ends the
process; other grammars take minutes. Here they end only a helper.
"""

import os
import resource
import select
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Literal

import msgspec

CPU_SECONDS = 2.0
_MEMORY_BYTES = 4 << 30
_STACK_BYTES = 1 << 20  # Well below a usual thread's, so what passes here is safe there.
_IDLE_SECONDS = 60.0


class Lexicon(msgspec.Struct, frozen=True):
    """What a grammar needs to know of the tokens."""

    tokenizer_json: str
    width: int  # of the logits
    eos_token_ids: tuple[int, ...]

    def tokenizer(self) -> Any:
        import llguidance

        return llguidance.LLTokenizer(self.tokenizer_json, eos_token=list(self.eos_token_ids))


class _Task(msgspec.Struct):
    kind: Literal["compile", "translate"]
    text: str
    lexicon: Lexicon | None  # in a helper's first task


class _Result(msgspec.Struct):
    text: str = ""
    error: str | None = None


def _end(helpers: list[subprocess.Popen[bytes]]) -> None:
    while helpers:
        with suppress(BrokenPipeError), helpers.pop() as helper:
            helper.kill()


class Trials:
    """Any thread may use it. There is a helper for each that does so at one time."""

    def __init__(self, lexicon: Lexicon | None) -> None:
        self._lexicon = lexicon
        self._idle: list[subprocess.Popen[bytes]] = []
        weakref.finalize(self, _end, self._idle)

    def compile(self, grammar: str) -> None:
        """Raises a `ValueError` that says why it cannot be used. It needs a lexicon."""
        self._ask("compile", grammar)

    def translate(self, gbnf: str) -> str:
        """The same grammar in Lark."""
        return self._ask("translate", gbnf)

    def _ask(self, kind: Literal["compile", "translate"], text: str) -> str:
        try:
            helper, fresh = self._idle.pop(), False
        except IndexError:
            helper, fresh = _start_helper(), True
        assert helper.stdin and helper.stdout
        task, line = _Task(kind, text, self._lexicon if fresh else None), b""
        try:
            with suppress(BrokenPipeError):
                helper.stdin.write(msgspec.json.encode(task) + b"\n")
                helper.stdin.flush()
            if not (line := helper.stdout.readline()):
                helper.wait()
        finally:
            if not line:
                _end([helper])
        if line:
            self._idle.append(helper)
            result = msgspec.json.decode(line, type=_Result)
            if result.error is not None:
                raise ValueError(result.error)
            return result.text
        if helper.returncode == -signal.SIGPROF:
            raise ValueError(f"it takes more than {CPU_SECONDS:g} s to compile")
        if -helper.returncode in (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS):
            raise ValueError("it is too large to compile, or its references are chained too deeply")
        if fresh:
            raise RuntimeError(f"the grammar helper ended with status {helper.returncode}")
        return self._ask(kind, text)  # It had been idle for too long, or was killed.


def _start_helper() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        start_new_session=True,  # Ctrl-C is for its parent, whose end closes its input.
    )


def first_line(error: str) -> str:
    return (error.strip().splitlines() or [""])[0][:300]


def _try(task: _Task, tokenizer: Any) -> _Result:
    import llguidance.gbnf_to_lark

    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # CPU time, so that load changes nothing.
    try:
        if task.kind == "translate":
            return _Result(llguidance.gbnf_to_lark.gbnf_to_lark(task.text))
        matcher = llguidance.LLMatcher(tokenizer, task.text, log_level=0).deep_copy()
        matcher.compute_bitmask()
        return _Result(error=first_line(matcher.get_error()) if matcher.is_error() else None)
    except Exception as error:  # The reader of GBNF raises plain exceptions.
        return _Result(error=first_line(str(error)))
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _help() -> None:
    for limit, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, _MEMORY_BYTES)):
        with suppress(ValueError):  # It is lower already.
            resource.setrlimit(limit, (most, most))
    threading.stack_size(_STACK_BYTES)
    tasks, results, tokenizer = sys.stdin.buffer, sys.stdout.buffer, None
    with ThreadPoolExecutor(1) as thread:
        while select.select([tasks], [], [], _IDLE_SECONDS)[0] and (line := tasks.readline()):
            task = msgspec.json.decode(line, type=_Task)
            try:
                tokenizer = task.lexicon.tokenizer() if task.lexicon else tokenizer
            except ValueError as error:
                unusable = f"llguidance cannot read this model's tokenizer: {error!s:.300}"
                print(msgspec.json.encode(_Result(error=unusable)).decode(), flush=True)
                return
            results.write(
                msgspec.json.encode(thread.submit(_try, task, tokenizer).result()) + b"\n"
            )
            results.flush()


if __name__ == "__main__":
    _help()
