"""vLLM's path for these names."""

from lockstep.api.text.chat import resolve_chat_template

__all__ = ["resolve_chat_template"]
