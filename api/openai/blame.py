"""Finds the field of a request that the engine refused."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from lockstep.api.openai.errors import ApiError
from lockstep.api.openai.requests import SamplingFields
from lockstep.api.text.tokenizer import TooLongError

_FIELD = re.compile(
    r"\b({}|logprobs|structured.outputs?|chat_template_kwargs|continue_final_message)\b".format(
        "|".join(SamplingFields.model_fields)
    )
)


@contextmanager
def blaming(default: str, **renamed: str) -> Iterator[None]:
    """Makes an `ApiError` of the engine's refusal, whose message starts by naming the field."""
    try:
        yield
    except ApiError:
        raise
    except TooLongError as error:
        raise ApiError(str(error), default, code="context_length_exceeded") from None
    except ValueError as error:
        named = _FIELD.search(str(error).partition(":")[0])
        field = named[1] if named else default
        field = "structured_outputs" if field.startswith("structured") else field
        raise ApiError(str(error), renamed.get(field, field)) from None
