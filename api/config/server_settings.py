"""Every setting of the server."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta

from lockstep.cluster.declaration import SettingError, setting
from lockstep.cluster.settings import Count, Positive

Seconds = Annotated[float, Meta(ge=0, le=1e6)]
Names = str | list[str] | None
ToolParser = Literal[
    "hermes",
    "llama3_json",
    "mistral",
    "granite",
    "glm45",
    "qwen3_coder",
    "qwen3_xml",
    "gemma4",
    "openai",
]


@dataclass(frozen=True, kw_only=True)
class RequestSettings:
    """How a request's body is read and answered, with or without HTTP."""

    enable_auto_tool_choice: bool = setting(
        False, "Let the model choose whether to call a tool. It needs tool_call_parser."
    )
    tool_call_parser: ToolParser | None = setting(
        None,
        "The form in which the model writes tool calls. Qwen's is hermes up to Qwen 3 and "
        "Qwen3-Next, and then qwen3_coder, also called qwen3_xml. gpt-oss's is openai.",
    )
    exclude_tools_when_tool_choice_none: bool = setting(
        False, "Keep tools from the chat template when tool_choice is none."
    )
    reasoning_parser: Literal["qwen3", "deepseek_r1", "glm45", "gemma4", "openai_gptoss"] | None = (
        setting(None, "Give what the model writes between its think tags as a message's reasoning.")
    )
    default_chat_template_kwargs: dict[str, Any] | None = setting(
        None, "Variables for the chat template, which a request's own override."
    )
    return_tokens_as_token_ids: bool = setting(
        False, "In logprobs, write each token as token_id:N, unless the request says otherwise."
    )
    max_nesting: Annotated[int, Meta(ge=8, le=200)] = setting(
        64, "The most levels of objects and lists in a request's body."
    )
    max_n: Count = setting(128, "The most samples that a request may ask of each prompt.")
    max_prompts: Count = setting(2048, "The most prompts in one request.")
    max_stop_strings: Count = setting(64, "The most stop strings in one request.")
    max_bad_words: Count = setting(1024, "The most bad words in one request.")
    max_stop_length: Count = setting(1024, "The most characters in a stop string or a bad word.")

    def __post_init__(self) -> None:
        if self.enable_auto_tool_choice and not self.tool_call_parser:
            raise SettingError("enable_auto_tool_choice needs tool_call_parser")
        others = {self.tool_call_parser, self.reasoning_parser} - {None, "openai", "openai_gptoss"}
        if self.harmony and others:
            raise SettingError(f"gpt-oss's format cannot be read together with {others.pop()}")

    @property
    def harmony(self) -> bool:
        """Whether answers are in gpt-oss's format, which holds both reasoning and calls."""
        return self.tool_call_parser == "openai" or self.reasoning_parser == "openai_gptoss"


@dataclass(frozen=True, kw_only=True)
class ServerSettings(RequestSettings):
    host: str = setting("127.0.0.1", "The address to listen on.")
    port: Annotated[int, Meta(ge=0, le=65535)] = setting(8000, "The port; 0 takes a free one.")
    served_model_name: Names = setting(
        None, "The name, or names, that clients call the model by. By default, the model's."
    )
    api_key: Names = setting(
        None,
        "The key, or keys, that every route but /live and /health asks for. By default "
        "LOCKSTEP_API_KEY, or else VLLM_API_KEY.",
    )
    public_metrics: bool = setting(False, "Serve /metrics without a key.")
    allowed_origins: list[str] | None = setting(
        None, "The origins whose web pages may call the server, as a JSON list. By default, none."
    )
    ssl_certfile: str | None = setting(None, "A certificate chain in PEM, to serve HTTPS.")
    ssl_keyfile: str | None = setting(None, "Its private key, if that is in another file.")
    derive_seed: bool = setting(
        False,
        "Give a request that has no seed one that follows from its prompt and the engine's seed, "
        "so that the same request always gets the same answer.",
    )
    log_format: Literal["text", "json"] = setting("text", "json writes an object on each line.")
    root_path: str = setting("", "The prefix that a proxy in front takes off each path.")

    max_body_bytes: Count = setting(8 << 20, "The largest body of a request.")
    max_body_items: Count = setting(
        300_000, "The most strings, lists and objects in a request's body, keys included."
    )
    max_request_tokens: Count = setting(
        2 << 20, "The most tokens of one request, in all its prompts and answers."
    )
    max_request_logprobs: Count = setting(
        4 << 20, "The most logprobs in one response, alternatives included."
    )
    max_request_list_items: Count = setting(
        8 << 20,
        "The most that a request's answers, times the token ids in its logit_bias, "
        "allowed_token_ids, stop_token_ids and bad_words, may come to.",
    )
    max_detokenize_tokens: Count = setting(1 << 18, "The most ids in a request to /detokenize.")
    max_upload_bytes: Count = setting(
        128 << 20, "The most bytes, in all, of bodies that are arriving or waiting to be parsed."
    )
    upload_timeout: Positive = setting(
        60.0, "Seconds that a request's headers may take to arrive, and again its body."
    )
    max_unread_bytes: Count = setting(
        128 << 20, "The most memory, in all, that is kept for clients that have stopped reading."
    )
    send_timeout: Positive = setting(
        60.0, "Seconds after which a client that has stopped reading its response is dropped."
    )
    max_queue_length: Count = setting(
        4096, "The most answers, running or waiting, at one time. Each prompt counts n times."
    )
    sse_keep_alive_interval: Seconds = setting(
        5.0, "Seconds of silence after which a stream gets a comment; 0 for none."
    )
    shutdown_timeout: Seconds = setting(
        30.0, "Seconds that requests have to finish after SIGTERM, before they get an error."
    )
    uvicorn_log_level: Literal["critical", "error", "warning", "info", "debug"] = setting(
        "info", "The least level of uvicorn's that is logged."
    )
    disable_uvicorn_access_log: bool = setting(False, "Do not log a line for each request.")
    enable_training_routes: bool = setting(
        False,
        "Serve the routes that pause the engine, put it to sleep and update its weights. It needs "
        "an API key.",
    )


def as_list(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else names or []
