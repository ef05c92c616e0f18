"""The bodies of requests. A field that is null is as one that is left out.

Ranges of sampling fields are checked by `SamplingParams`.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError, field_validator

from lockstep.api.openai.errors import ApiError, invalid

_Item = TypeVar("_Item")
# Stops at the first fault, so that a million wrong items do not make a million errors.
Items: TypeAlias = Annotated[list[_Item], Field(fail_fast=True)]
TokenIds: TypeAlias = Items[StrictInt]

_MEDIA = re.compile("image|audio|video|file|document")
_LACKING: Mapping[str, tuple[Any, ...]] = {
    "length_penalty": (1,),
    "modalities": (["text"],),
    "truncation_side": ("left",),
    "verbosity": ("medium",),
} | dict.fromkeys(
    str.split(
        """
    audio chat_template early_stopping ec_transfer_params function_call functions
    guided_whitespace_pattern kv_transfer_params logits_processors logprob_token_ids
    mm_processor_kwargs prompt_embeds repetition_detection return_prompt_text return_token_offsets
    structural_tag suffix thinking_token_budget use_beam_search vllm_xargs watermarking
    web_search_options
    """
    ),
    (),
)
"""Fields of OpenAI's or vLLM's that would change the result. Off, or at these values, they pass."""

_WITHOUT_MEANING = frozenset(
    str.split(
        """
    guided_decoding_backend metadata prediction prompt_cache_key prompt_cache_retention
    request_id safety_identifier service_tier session_id store stream_interval user
    """
    )
)


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")


class Body(Open):
    model: str | None = None

    def unknown_fields(self) -> list[str]:
        return [
            n for n in self.model_extra or () if n not in _LACKING and n not in _WITHOUT_MEANING
        ]


class StreamOptions(Open):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchema(Open):
    name: str | None = None
    schema_: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None


class ResponseFormat(Open):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class SamplingFields(BaseModel):
    """The fields that `SamplingParams` has under the same name, with the same meaning."""

    n: int | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[Annotated[str, Field(max_length=20)], float] | None = None
    allowed_token_ids: TokenIds | None = None
    bad_words: Items[str] | None = None
    stop: str | Items[str] | None = None
    stop_token_ids: TokenIds | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    min_tokens: int | None = None
    prompt_logprobs: int | None = None
    truncate_prompt_tokens: int | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    best_of: int | None = None


class GenerationRequest(SamplingFields, Body):
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    echo: bool | None = None
    add_special_tokens: bool | None = None
    cache_salt: str | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: dict[str, Any] | None = None
    guided_json: str | dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    guided_grammar: str | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    receipt: bool | None = None
    priority: Any = Field(
        default=None, json_schema_extra={"type": "integer"}
    )  # Only a policy reads it.


class CompletionRequest(GenerationRequest):
    prompt: str | TokenIds | Items[str] | Items[TokenIds]
    logprobs: int | None = None


class TextOnly(Open):
    """A part of a message, whose `type` could have named another medium."""

    @field_validator("type", mode="before", check_fields=False)
    @classmethod
    def _refuse_media(cls, kind: object) -> object:
        if isinstance(kind, str) and (medium := _MEDIA.search(kind)):
            raise ValueError(
                f"Lockstep reads only text, and this is {medium[0]} input; of a multimodal "
                "checkpoint it runs the text model"
            )
        return kind


class Part(TextOnly):
    type: Literal["text", "input_text", "output_text", "refusal"]
    text: str | None = None
    refusal: str | None = None


class CalledFunction(Open):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(Open):
    id: str | None = None
    type: Literal["function"] | None = None
    function: CalledFunction


class Message(Open):
    role: str
    content: str | Items[Part | str] | None = None
    tool_calls: Items[ToolCall] | None = None
    tool_call_id: str | None = None


class Function(Open):
    name: Annotated[str, Field(min_length=1, max_length=256)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Open):
    type: Literal["function"] = "function"
    function: Function


class NamedFunction(Open):
    name: str


class NamedTool(Open):
    type: Literal["function"] = "function"
    function: NamedFunction


class ToolSubset(Open):
    mode: Literal["auto", "required"]
    tools: Items[NamedTool]


class AllowedTools(Open):
    type: Literal["allowed_tools"]
    allowed_tools: ToolSubset


class Conversation(Body):
    """What a chat template is given."""

    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)]
    tools: Items[Tool] | None = None
    documents: Items[dict[str, Any]] | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class ChatRequest(GenerationRequest, Conversation):
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tool_choice: Literal["none", "auto", "required"] | NamedTool | AllowedTools | None = None
    parallel_tool_calls: bool | None = None
    include_reasoning: bool | None = None


def _check_value(value: Any, field: str, levels: int, most: int) -> None:
    if isinstance(value, str):
        try:
            value.isascii() or value.encode()
        except UnicodeEncodeError:
            raise ApiError(f"{field} has a lone surrogate, so it is not text", field) from None
    elif isinstance(value, dict | list):
        if levels > most:
            raise ApiError(f"{field} is nested more than {most} levels deep", field)
        items = [*value, *value.values()] if isinstance(value, dict) else value
        for item in () if set(map(type, items)) == {int} else items:
            _check_value(item, field, levels + 1, most)


_Body = TypeVar("_Body", bound=Body)


def parse(shape: type[_Body], body: Any, max_nesting: int) -> _Body:
    if not isinstance(body, dict):
        raise ApiError("the body must be a JSON object")
    for name, value in body.items():
        _check_value(name, "a field's name", 1, max_nesting)
        _check_value(value, name[:60], 2, max_nesting)
        asks = value or (name == "thinking_token_budget" and value is not None)
        if name in _LACKING and asks and value not in _LACKING[name]:
            instead = "; the server's --chat-template sets one" if name == "chat_template" else ""
            raise ApiError(
                f"Lockstep does not support {name} in a request{instead}",
                name,
                code="unsupported_parameter",
            )
    try:
        return shape.model_validate(body)
    except ValidationError as error:
        raise invalid(error, body) from None
