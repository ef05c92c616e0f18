"""vLLM's path for these names."""

from lockstep.api.request.inputs import PromptType, TextPrompt, TokensPrompt

__all__ = ["PromptType", "TextPrompt", "TokensPrompt"]
