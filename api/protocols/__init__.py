"""The protocols that the server and batch jobs speak, each behind the same few calls.

OpenAI's Responses and Anthropic's Messages are translations. A request becomes the body of a chat,
so all three give one conversation the same prompt and the same tokens.
"""

from lockstep.api.protocols.messages import Messages
from lockstep.api.protocols.protocol import Completions, Protocol
from lockstep.api.protocols.responses import Responses

PROTOCOLS: dict[str, Protocol] = {
    "/v1/chat/completions": Completions("chat"),
    "/v1/completions": Completions("completion"),
    "/v1/responses": Responses(),
    "/v1/messages": Messages(),
}
"""By their routes."""

__all__ = ["PROTOCOLS", "Protocol"]
