"""Tries a grammar when its request arrives, so that a wrong or huge one is refused at once."""

import functools
import logging
from contextlib import ExitStack
from typing import Any

from lockstep.cluster.grammar.messages import Job, Lexicon, Result
from lockstep.cluster.grammar.processes import ATTEMPTS, HelperEnded, Helpers

logger = logging.getLogger("lockstep")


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


def _fault(helpers: Helpers, grammar: str) -> str | None:
    result = _result(helpers, Job("try", grammar))
    if result.may_overlap:
        logger.warning(
            "a schema has a oneOf whose branches may overlap, and it is enforced as anyOf; "
            "a required property with a const of its own in each branch keeps them apart"
        )
    return result.error


class Trials:
    """Any thread may use it."""

    def __init__(self, lexicon: Lexicon) -> None:
        self.lexicon = lexicon
        self.fault = functools.lru_cache(128)(functools.partial(_fault, Helpers(lexicon)))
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
