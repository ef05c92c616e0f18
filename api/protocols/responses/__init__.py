"""OpenAI's Responses API, without stored state."""

from collections.abc import Sequence

from lockstep.api.openai import Call
from lockstep.api.outputs import RequestOutput
from lockstep.api.protocols.conversation import Translation
from lockstep.api.protocols.protocol import Events, Json
from lockstep.api.protocols.responses.request import RENAMED, ResponsesRequest
from lockstep.api.protocols.responses.response import Response


class Responses(Translation):
    request, id_prefix, renamed = ResponsesRequest, "resp_", RENAMED

    def whole(
        self, call: Call, results: Sequence[RequestOutput], id: str, created: int, cached: bool
    ) -> Json:
        return Response(call, id, created).whole(results[0], cached)

    def events(self, call: Call, id: str, created: int) -> Events:
        return Response(call, id, created)
