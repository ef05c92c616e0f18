"""Tries a grammar when its request arrives, so that a wrong or huge one is refused at once."""

import functools
from contextlib import ExitStack
from typing import Any

from lockstep.cluster.grammar.messages import Job, Lexicon, Result
from lockstep.cluster.grammar.processes import ATTEMPTS, HelperEnded, Helpers


def _result(helpers: Helpers, job: Job, attempts: int = ATTEMPTS) -> Result:
    try:
        with ExitStack() as ending:
            ending.callback((helper := helpers.start(job)).end)
            return helper.ask(None, Result)
    except HelperEnded as ended:
        if ended.exhausted:
            return Result(error=ended.exhausted)
        if attempts == 1:
            raise
    return _result(helpers, job, attempts - 1)


_TRANSLATORS = Helpers(None)


@functools.lru_cache(16)
def lark_from_gbnf(gbnf: str) -> str:
    result = _result(_TRANSLATORS, Job("translate", gbnf))
    if result.error is not None:
        raise ValueError(result.error)
    return result.text


class Trials:
    """Any thread may use it."""

    def __init__(self, lexicon: Lexicon) -> None:
        self.lexicon, helpers = lexicon, Helpers(lexicon)
        self.fault = functools.lru_cache(128)(
            lambda grammar: _result(helpers, Job("try", grammar)).error
        )
        """Why a grammar must not be given to a driver, or `None`."""

    def check(self, grammar: str) -> None:
        if (fault := self.fault(grammar)) is not None:
            raise ValueError(f"structured_outputs is not usable: {fault}")

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return self.lexicon.tokenizer()

    def is_marker(self, token: int) -> bool:
        """Whether a grammar can only name the token by its id, and never match it as text."""
        return bool(self._tokenizer.is_special_token(token))
