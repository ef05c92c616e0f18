"""OpenAI's completions and chat protocols, with no transport.

    call = prepare_call("chat", body, engine, Options(seed=7))  # raises ApiError
    outputs = ...  # run each of call.requests through engine.add_prepared, to its last output
    response = response_body(call, outputs, call.id_prefix + "123", created=0)  # raises ApiError

`body` is parsed JSON. A call has one request for each prompt, and `outputs` are in that order.
`ApiError.status` and `ApiError.body()` give the error as OpenAI would. If `call.request.stream`
is set, the outputs are deltas, which a `Chunker` turns into chunks; `Options(streaming=False)`
refuses such a body. Nothing here reads a clock, and only a seed that neither the body nor the
options give is random.
"""

from lockstep.api.openai.call import Call, Kind, Options
from lockstep.api.openai.errors import ApiError
from lockstep.api.openai.prepare import prepare_call
from lockstep.api.openai.requests import ChatRequest, CompletionRequest
from lockstep.api.openai.responses import Chunker, response_body

__all__ = [
    "ApiError",
    "Call",
    "ChatRequest",
    "Chunker",
    "CompletionRequest",
    "Kind",
    "Options",
    "prepare_call",
    "response_body",
]
