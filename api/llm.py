"""Offline generation."""

import functools
import itertools
import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias

from lockstep.api.config.engine_args import EngineArgs
from lockstep.api.controls.calls import Controls
from lockstep.api.controls.operations import Operation
from lockstep.api.engine import LLMEngine, refuse_lacking
from lockstep.api.identity import on_one_day
from lockstep.api.outputs import CompletionOutput, FailedRequestsError, RequestOutput
from lockstep.api.progress_bar import progress_bar
from lockstep.api.reading import end_of_prompt
from lockstep.api.request.inputs import Prepared, PromptType
from lockstep.api.request.structured import continuing
from lockstep.api.text.chat import CONTENT_FORMATS, Conversation, load_chat_template, text_of
from lockstep.scheduler import plain
from lockstep.scheduler.sampling_params import RequestOutputKind, SamplingParams

if TYPE_CHECKING:
    from lockstep.api.verify import Verdict

logger = logging.getLogger("lockstep")

OnError: TypeAlias = Literal["return", "raise"]
_Params: TypeAlias = SamplingParams | Sequence[SamplingParams] | None
_Progress: TypeAlias = bool | Callable[..., Any]


def _as_batch(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | bytes | Mapping):
        return [prompts]
    if isinstance(prompts := plain.unboxed(prompts), str):
        return [prompts]
    batch = list(map(plain.unboxed, prompts))
    return [batch] if batch and all(isinstance(item, Integral) for item in batch) else batch


class LLM(Controls):
    """A model on its ranks. It takes the arguments of `EngineArgs`."""

    def __init__(self, model: str | PathLike[str], **arguments: Any) -> None:
        self.llm_engine = LLMEngine(EngineArgs(model, **arguments))
        self.model_config = self.llm_engine.model_config
        self._names, self._lock = map(str, itertools.count()), threading.RLock()

    @property
    def fingerprint(self) -> str:
        return self.llm_engine.fingerprint

    @property
    def _controlled(self) -> LLMEngine:
        return self.llm_engine

    def _operate(self, operation: Operation) -> None:
        with self._lock:
            self.llm_engine._operate(operation)

    def _refuse_if_asleep(self) -> None:
        if self.is_sleeping():
            raise ValueError("the engine is asleep; call wake_up() first")

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**vars(engine_args))

    @classmethod
    def from_config(cls, path: str | PathLike[str], **overrides: Any) -> Self:
        """Launch what a deployment's YAML file describes. Arguments override it."""
        return cls.from_engine_args(EngineArgs.from_config(path, **overrides))

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType] | None = None,
        sampling_params: _Params = None,
        prompt_token_ids: Sequence[int] | Sequence[Sequence[int]] | None = None,
        *,
        use_tqdm: _Progress = True,
        on_error: OnError = "return",
        tokenization_kwargs: Mapping[str, Any] | None = None,
        lora_request: None = None,
        priority: list[int] | None = None,
    ) -> list[RequestOutput]:
        """One result for each prompt, in order.

        A bad prompt costs only itself: its result has an `error`. With `on_error="raise"`, a
        `FailedRequestsError` that carries all the results is raised once the rest are answered.
        """
        refuse_lacking(lora_request=lora_request)
        if prompts is None and prompt_token_ids is None:
            raise ValueError("give prompts or prompt_token_ids")

        def prepare(prompt: PromptType, params: SamplingParams) -> Prepared:
            return self.llm_engine.prepare(prompt, params, tokenization_kwargs)

        batch = _as_batch(prompts if prompt_token_ids is None else prompt_token_ids)
        return self._run(batch, prepare, sampling_params, use_tqdm, on_error, priority)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: _Params = None,
        use_tqdm: _Progress = True,
        lora_request: None = None,
        *,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        priority: list[int] | None = None,
        on_error: OnError = "return",
    ) -> list[RequestOutput]:
        """As `generate`, for one conversation or a list of them."""
        refuse_lacking(lora_request=lora_request)
        if chat_template_content_format not in CONTENT_FORMATS:
            raise ValueError(
                f"chat_template_content_format must be one of {', '.join(CONTENT_FORMATS)}, "
                f"not {plain.shown(chat_template_content_format)}"
            )
        engine, template = self.llm_engine, load_chat_template(chat_template)
        options = {"add_special_tokens": False, **(tokenization_kwargs or {})}

        def prepare(conversation: Conversation, params: SamplingParams) -> Prepared:
            render = functools.partial(
                engine.chat.render,
                conversation,
                template,
                add_generation_prompt,
                continue_final_message,
                tools,
                chat_template_kwargs,
                content_format=chat_template_content_format,
            )
            text, identity = on_one_day(
                render, lambda: engine.identities.offline(template, chat_template_content_format)
            )
            request = engine.prepare(text, params, options)
            if continue_final_message and (wanted := request.params.structured_outputs):
                _, prefill = end_of_prompt(text, text_of(conversation[-1].get("content")), None)
                if prefill and (rest := continuing(wanted, prefill, engine.preparer.grammars)):
                    request.params.structured_outputs = rest
                    request = engine.prepare(text, request.params, options)
            request.identity = identity
            return request

        messages = _as_batch(messages) if not isinstance(messages, str | Mapping) else messages
        many = not messages or any(isinstance(item, list | tuple) for item in messages)
        batch = list(messages) if many else [messages]
        return self._run(batch, prepare, sampling_params, use_tqdm, on_error, priority)

    def _run(
        self,
        batch: list[Any],
        prepare: Callable[[Any, SamplingParams], Prepared],
        params: _Params,
        use_tqdm: _Progress,
        on_error: OnError,
        priority: object,
    ) -> list[RequestOutput]:
        if on_error not in ("return", "raise"):
            raise ValueError(f'on_error must be "return" or "raise", not {on_error!r}')
        params = self.get_default_sampling_params() if params is None else params
        each = list(params) if isinstance(params, Sequence) else [params] * len(batch)
        if len(each) != len(batch):
            raise ValueError(f"there are {len(batch)} prompts and {len(each)} sampling parameters")
        priorities = self._priorities(priority, len(batch))

        results: dict[str, RequestOutput | None] = {}
        with self._lock:
            self._refuse_if_asleep()
            try:
                for prompt, own, rank in zip(batch, each, priorities, strict=True):
                    results[name := next(self._names)] = None
                    try:
                        request = prepare(prompt, own)
                    except ValueError as error:
                        results[name] = self._refusal(name, prompt, str(error))
                        continue
                    request.params.output_kind = RequestOutputKind.FINAL_ONLY
                    request.priority = rank
                    self.llm_engine.add_prepared(name, request)
                self._finish(results, use_tqdm)
                self.llm_engine.finish_audits()
            except BaseException:
                self.llm_engine.abort_request(results)
                raise
        ordered = [result for result in results.values() if result]
        for index, result in enumerate(ordered):
            if result.error:
                logger.warning("prompt %d failed: %s", index, result.error)
        if on_error == "raise" and any(result.error for result in ordered):
            raise FailedRequestsError(ordered)
        return ordered

    def _priorities(self, given: object, prompts: int) -> list[int]:
        each = (
            given if isinstance(given := plain.unboxed(given), list | tuple) else [given] * prompts
        )
        numbers = list(map(self.llm_engine.checked_priority, each))
        if any(numbers) and len(numbers) != prompts:
            raise ValueError(f"there are {prompts} prompts and {len(numbers)} priorities")
        return numbers if any(numbers) else [0] * prompts

    def _finish(self, results: dict[str, RequestOutput | None], use_tqdm: _Progress) -> None:
        left = sum(result is None for result in results.values())
        progress: Any = use_tqdm if callable(use_tqdm) else progress_bar
        options = {"total": len(results), "initial": len(results) - left, "disable": not use_tqdm}
        with progress(desc="Processed prompts", dynamic_ncols=True, **options) as bar:
            while left and self.llm_engine.has_unfinished_requests():
                for output in self.llm_engine.step():
                    if output.finished and output.request_id in results:
                        results[output.request_id] = output
                        left -= 1
                        bar.update()

    def _refusal(self, name: str, prompt: object, error: str) -> RequestOutput:
        text = prompt.get("prompt") if isinstance(prompt, Mapping) else prompt
        output = CompletionOutput(0, "", [], None, None, finish_reason="error")
        return RequestOutput(
            name,
            text if isinstance(text, str) else None,
            [],
            None,
            [output],
            finished=True,
            fingerprint=self.fingerprint,
            error=error,
        )

    def verify(self, saved: object, input: str | PathLike[str] | None = None) -> "list[Verdict]":
        """A verdict for each answer, in order, by one prefill each.

        `saved` is a receipt, a response, a row of a batch's output or a `RequestOutput`; a list of
        them; or the path or URL of a file of them. For answers in the other arithmetic, a second
        engine runs beside this one until they are checked. With a batch job's `input`, each answer
        must also be to its own row, and each row must have one.
        """
        from lockstep.api.verify import JobInput, verify

        job = None if input is None else JobInput(input, self.llm_engine.args.seed)
        with self._lock:
            self._refuse_if_asleep()
            return list(verify(saved, self.llm_engine.args, self.llm_engine, job))

    def get_tokenizer(self) -> Any:
        return self.llm_engine.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        return SamplingParams(**self.model_config.get_diff_sampling_param())

    def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        with self._lock:
            return self.llm_engine.reset_prefix_cache()

    def shutdown(self) -> None:
        with self._lock:
            self.llm_engine.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()
