"""Logprobs in the forms that the two routes have.

Of `FlatLogprobs`, which the server asks for, each long list is an iterator. Its items are made
only as they are written out, since they take a hundred times the memory of the arrays.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from lockstep.api.openai.call import Call
from lockstep.api.outputs import Logprobs
from lockstep.api.request.flat_logprobs import FlatLogprobs

_MASKED = -9999.0  # as OpenAI and vLLM write it


def joined(first: Sequence[Any], second: Sequence[Any]) -> Any:
    """Two sequences of tables as one, which is flat if the first is."""
    both: Any = first[:]
    both += second
    return both


def _listed(items: Iterator[Any], tables: Sequence[Logprobs | None]) -> Iterable[Any]:
    return items if isinstance(tables, FlatLogprobs) else list(items)


def _label(call: Call, token: int) -> str:
    """A part of a character is written as OpenAI writes it, so no two such tokens look alike."""
    if call.tokens_as_ids:
        return f"token_id:{token}"
    raw = call.tokenizer.token_bytes(token)
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


def _finite(logprob: float) -> float:
    """JSON has no minus infinity, which a processed mode gives to a token that is masked."""
    return _MASKED if logprob == -math.inf else logprob


def _best_first(entries: Logprobs) -> list[int]:
    return sorted(entries, key=lambda token: (-entries[token].logprob, token))


def chat_logprobs(
    call: Call, tokens: Sequence[int], tables: Sequence[Logprobs], alternatives: int
) -> dict[str, Any]:
    def entry(token: int, table: Logprobs) -> dict[str, Any]:
        raw = list(call.tokenizer.token_bytes(token))
        return {
            "token": _label(call, token),
            "logprob": _finite(table[token].logprob),
            "bytes": raw,
        }

    content = (
        entry(token, table)
        | {"top_logprobs": [entry(top, table) for top in _best_first(table)[:alternatives]]}
        for token, table in zip(tokens, tables, strict=True)
    )
    return {"content": _listed(content, tables)}


def completion_logprobs(
    call: Call, tokens: Sequence[int], tables: Sequence[Logprobs | None], offsets: list[int]
) -> dict[str, Any]:
    def top(table: Logprobs) -> dict[str, float]:
        labelled: dict[str, float] = {}
        for token in _best_first(table):  # If two tokens are spelt alike, the likelier stays.
            labelled.setdefault(_label(call, token), _finite(table[token].logprob))
        return labelled

    own = (
        table[token].logprob if table else None for token, table in zip(tokens, tables, strict=True)
    )
    return {
        "text_offset": offsets,
        "tokens": _listed((_label(call, token) for token in tokens), tables),
        "token_logprobs": _listed(own, tables),
        "top_logprobs": _listed((top(table) if table else None for table in tables), tables),
    }


def prompt_logprobs(tables: Sequence[Logprobs | None]) -> Iterable[dict[str, Any] | None]:
    """vLLM's field."""
    positions = (
        {
            str(token): {"logprob": e.logprob, "rank": e.rank, "decoded_token": e.decoded_token}
            for token, e in table.items()
        }
        if table
        else None
        for table in tables
    )
    return _listed(positions, tables)
