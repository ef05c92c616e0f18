"""The engine that is stepped by hand. `LLM` and `AsyncLLM` stand on it."""

import itertools
import logging
import os
import weakref
from collections.abc import Iterable, Mapping
from contextlib import closing
from datetime import datetime
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any, Self

from msgspec.structs import replace

from lockstep.api.config.engine_args import EngineArgs
from lockstep.api.config.model_config import ModelConfig
from lockstep.api.controls.calls import Controls
from lockstep.api.controls.operations import Operation, Operations
from lockstep.api.controls.transfer import Transfer
from lockstep.api.identity import Identities
from lockstep.api.outputs import Origin, RequestOutput
from lockstep.api.request.answer import Answer, Sample
from lockstep.api.request.audits import Auditor
from lockstep.api.request.backlog import Backlog
from lockstep.api.request.inputs import Prepared, Preparer, PromptType
from lockstep.api.request.prompt_uses import PromptUses
from lockstep.api.text.chat import ChatRenderer, load_chat_template
from lockstep.api.text.tokenizer_files import load_tokenizer
from lockstep.cluster.declaration import SettingError
from lockstep.cluster.fleet.status import Status
from lockstep.cluster.interface import Deployment
from lockstep.cluster.kinds import requests_per_step
from lockstep.cluster.model import find_model
from lockstep.cluster.replica.blueprint import Profile
from lockstep.cluster.start import deploy
from lockstep.cluster.weights.updates import Staging, most_bytes
from lockstep.scheduler import plain
from lockstep.scheduler.messages import LOWEST_PRIORITY, Request, Update
from lockstep.scheduler.sampling_params import SamplingParams
from lockstep.scheduler.seeds import Seeds

logger = logging.getLogger("lockstep")


def refuse_lacking(**arguments: object) -> None:
    """For vLLM's arguments that are accepted only while they ask for nothing."""
    for name, value in arguments.items():
        value = plain.unboxed(value)
        if any(value) if isinstance(value, list | tuple) else value:
            raise ValueError(f"Lockstep does not support {name}")


def _template_date(text: str | None) -> datetime | None:
    try:
        return datetime.fromisoformat(text) if text else None
    except ValueError as error:
        raise SettingError(f"chat_template_date cannot be {text!r}: {error}") from None


def _announce(profile: Profile, fingerprint: str) -> None:
    version = profile.identity.arithmetic
    where = "on CPUs" if version == 1 else "with the same bits on every CPU and GPU"
    logger.info("running arithmetic %d, %s; the fingerprint is %s", version, where, fingerprint)
    if profile.faster_in_2:
        logger.info(
            "arithmetic=2 would be faster on the ranks' processors; its answers have other bits"
        )


def _close(deployment: Deployment, owner: int) -> None:
    if os.getpid() == owner:  # A forked child must leave its parent's ranks alone.
        deployment.close()


class LLMEngine(Controls):
    """One thread uses it at a time, though any may call `prepare`, `chat.render` and `wake`."""

    def __init__(self, engine_args: EngineArgs, *, serving: bool = False) -> None:
        """With `serving`, even a lone GPU's rank gets a process of its own."""
        self.args = args = EngineArgs(**vars(engine_args))  # Fields may have been assigned to.
        if args.dtype not in ("auto", "bfloat16"):
            logger.warning("dtype is %s, but Lockstep's arithmetic is always bf16", args.dtype)
        template, date = (
            load_chat_template(args.chat_template),
            _template_date(args.chat_template_date),
        )
        model = find_model(args)
        self.model_config = ModelConfig(args, model)

        self._deployment = deploy(args, model, serving)
        self._finalizer = weakref.finalize(self, _close, self._deployment, os.getpid())
        try:
            self.text = load_tokenizer(args, model)  # While the ranks start.
            self._deployment.wait_until_ready()
        except BaseException:
            self.shutdown()
            raise
        self.tokenizer = self.text.hf
        self.chat = ChatRenderer(self.tokenizer, template, date, args.chat_template_content_format)
        profile = self._deployment.profile
        self.model_config.fit_to(profile.limits)
        self.preparer = preparer = Preparer(self.model_config, self.text, profile.limits)
        self.prepare = preparer.prepare
        self.identity = profile.identity
        self.fingerprint = profile.identity.fingerprint(preparer.vocabulary)
        self.identities = Identities(self)
        _announce(profile, self.fingerprint)

        self._router = self._deployment.router
        self._seeds, self._ids = Seeds(args.seed, PromptUses().count), itertools.count()
        self._positions = profile.limits.positions
        self._backlog = Backlog(requests_per_step(args))
        places = max(requests_per_step(args) // 16, 1)
        self.auditor = Auditor(args.audit_fraction, self._deployment, self._ids, places)
        self._answers: dict[str, Answer] = {}
        self._samples: dict[int, tuple[Answer, Sample]] = {}
        self._not_begun: dict[str, list[Request]] = {}  # while `operations` admits none
        self._unread: list[RequestOutput] = []  # from steps that an operation ran

        # A cycle would keep the ranks of an engine that is dropped until a garbage collection.
        self.operations = Operations(weakref.proxy(self), self._deployment)
        self.weight_version = "default"
        self.new_staging = partial(Staging, args, model, profile.identity)
        self.transfer = Transfer(self.new_staging, args.weight_transfer_timeout)

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs, usage_context: object = None) -> Self:
        return cls(engine_args)

    def add_request(
        self,
        request_id: str,
        prompt: PromptType,
        params: SamplingParams,
        arrival_time: float | None = None,
        lora_request: None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        trace_headers: Mapping[str, str] | None = None,
        priority: int = 0,
    ) -> str:
        """A bad request raises a `ValueError` and leaves the engine as it was."""
        refuse_lacking(lora_request=lora_request)
        name: str = plain.request_id(request_id)
        request = self.prepare(prompt, params, tokenization_kwargs)
        request.priority = self.checked_priority(priority)
        self.add_prepared(name, request)
        return name

    def checked_priority(self, priority: object) -> int:
        number = plain.integer("priority", plain.unboxed(priority) or 0, -LOWEST_PRIORITY)
        if number and self.args.scheduling_policy != "priority":
            raise ValueError(
                'Lockstep does not support priority without scheduling_policy="priority"'
            )
        return min(number, LOWEST_PRIORITY - 1)

    def add_prepared(self, request_id: str, request: Prepared, group: int = 0) -> None:
        """Groups take turns. Within one, requests start in the order that they were added."""
        if self._deployment.error:
            raise self._deployment.error
        if request_id in self._answers:
            raise ValueError(f"the request id {request_id!r} is already in use")
        if request.sampling.grammar:
            self._router.lexicon = self.preparer.grammars.lexicon
        params, seed = request.params, request.params.seed
        if seed is None:
            seed = self._seeds.give(request.prompt, params.greedy)
        flat = params.flat_logprobs and params.logprobs is not None
        samples = [
            Sample(next(self._ids), _nth_seed(seed, index), flat) for index in range(params.n)
        ]
        identity = request.identity or self.identities.offline()
        origin = Origin(params, request.sampling, self.identity, identity, request.reading)
        answer = Answer(request_id, request, samples, self.text, self.fingerprint, origin)
        self._answers[request_id] = answer
        most = min(request.sampling.max_tokens, self._room(request))
        sampling = replace(request.sampling, max_tokens=most, engine_stops=answer.engine_stops)
        prompt = list(request.prompt)  # The caller is given the other, and may change it.
        requests = self._not_begun[request_id] = []
        for sample in samples:
            self._samples[sample.id] = answer, sample
            sampling = replace(sampling, seed=sample.seed % (1 << 64))
            requests.append(
                Request(
                    sample.id,
                    prompt,
                    sampling,
                    request.cache_salt,
                    claim=request.claim,
                    group=group,
                    priority=request.priority,
                )
            )
            sampling = replace(sampling, prompt_logprobs=None)  # Only the first need score it.
        self._begin()

    def _begin(self) -> None:
        if self._not_begun and self.operations.admits:
            waiting, self._not_begun = self._not_begun, {}
            for name, requests in waiting.items():
                for request in requests:
                    (self._backlog.add if request.group else self._router.submit)(request, name)

    def set_stalled(self, group: int, stalled: bool) -> None:
        """While nobody reads a group's answers, they give way to all others."""
        groups = self._router.stalled
        self._router.stalled = groups | {group} if stalled else groups - {group}

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """An id that is unknown or finished is passed over."""
        self.abort(request_ids)

    def abort(self, request_ids: str | Iterable[str]) -> list[RequestOutput]:
        """As `abort_request`, and returns each request's last output."""
        outputs: list[RequestOutput] = []
        for name in plain.request_ids(request_ids):
            self._not_begun.pop(name, None)
            if answer := self._answers.pop(name, None):
                for sample in answer.samples:
                    if self._samples.pop(sample.id, None):
                        self._withdraw(sample)
                        answer.finish(sample, "abort")
                outputs += filter(None, [answer.output()])
        self._deployment.flush()
        return outputs

    def step(self) -> list[RequestOutput]:
        """Wait for the next step, and return an output for each request that it advanced."""
        runs = self._answers and self.operations.admits
        return self.poll(None) if runs or self._unread else []

    def poll(self, timeout: float | None) -> list[RequestOutput]:
        """As `step`, but waits for `wake` or `timeout` even when idle, watching the ranks."""
        unread, self._unread = self._unread, []
        return unread or self._poll(timeout)

    def _poll(self, timeout: float | None) -> list[RequestOutput]:
        advanced: dict[str, Answer] = {}
        self._begin()
        self._submit_due()
        for update in self._deployment.poll(timeout):
            if update.request not in self._samples:
                self.auditor.take(update)
                continue
            answer, sample = self._samples[update.request]
            if update.finish_reason == "length":
                update = self._unless_outgrown(answer.request, update)
            answer.take(sample, update)
            advanced[answer.name] = answer
            if sample.finish_reason:
                del self._samples[sample.id]
                self._withdraw(sample)  # The driver knows nothing of stop strings.
                self.auditor.offer(answer, sample)
                if answer.finished:
                    del self._answers[answer.name]
        self._submit_due()
        self._deployment.flush()
        return [output for answer in advanced.values() if (output := answer.output())]

    def _submit_due(self) -> None:
        for request, name in self._backlog.due():
            self._router.submit(request, name)
        if self.auditor and self.operations.admits:
            self.auditor.submit_due()

    def finish_audits(self) -> None:
        """Audits advance only while the engine is stepped, so call this before leaving it idle."""
        while self.auditor and self.operations.admits:
            self._unread += self._poll(None)

    def _withdraw(self, sample: Sample) -> None:
        self._backlog.remove(sample.id)
        self._router.abort(sample.id)

    def _room(self, request: Prepared) -> int:
        """The longest answer that the KV cache holds. Its last token is never computed."""
        return self._positions - len(request.prompt) + 1

    def _unless_outgrown(self, request: Prepared, update: Update) -> Update:
        """An answer that the cache cut short is an error: `length` would depend on the cluster."""
        if request.sampling.max_tokens <= self._room(request):
            return update
        error = (
            f"the answer outgrew the KV cache, which has {self._positions} positions, after a "
            f"prompt of {len(request.prompt)} tokens and {self._room(request)} more; set "
            "max_tokens or raise kv_cache_memory_bytes"
        )
        return replace(update, finish_reason="error", error=error, code="cache_too_small")

    @property
    def _controlled(self) -> Self:
        return self

    def _operate(self, operation: Operation) -> None:
        with closing(operation):
            for _ in operation:
                self._unread += self._poll(None)

    @cached_property
    def most_update_bytes(self) -> int:
        return most_bytes(self._deployment.blueprint.setup.spec)

    def has_begun_requests(self) -> bool:
        return len(self._answers) > len(self._not_begun)

    def abort_begun(self) -> None:
        """The next step gives their last outputs."""
        self._unread += self.abort([name for name in self._answers if name not in self._not_begun])

    def fingerprint_with(self, weights: str) -> str:
        return replace(self.identity, weights=weights).fingerprint(self.preparer.vocabulary)

    def take_identity(self) -> None:
        """After an update, which no request has outlasted but those that wait to begin."""
        self.identity = self._deployment.profile.identity
        self.fingerprint = self.fingerprint_with(self.identity.weights)
        for name in self._not_begun:
            self._answers[name].move_to(self.fingerprint, self.identity)
        logger.info("the weights are updated; the fingerprint is %s", self.fingerprint)

    @property
    def model_executor(self) -> SimpleNamespace:
        """The way by which TRL reaches vLLM's weights in its own process."""

        def reload_weights(weights_iterator: Any, is_checkpoint_format: bool = True) -> None:
            self.update_weights(weights_iterator)

        runner = SimpleNamespace(reload_weights=reload_weights)
        return SimpleNamespace(driver_worker=SimpleNamespace(model_runner=runner))

    def wake(self) -> None:
        self._deployment.wake()

    def has_unfinished_requests(self) -> bool:
        return bool(self._answers or self._unread)

    def get_num_unfinished_requests(self) -> int:
        return len(self._answers)

    def get_tokenizer(self) -> Any:
        return self.tokenizer

    def get_model_config(self) -> ModelConfig:
        return self.model_config

    def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        """Running requests need no reset, since they would compute the same again."""
        self._router.reset_prefix_cache()
        self._deployment.flush()
        return True

    def status(self) -> Status:
        status, waiting = self._deployment.status(), sum(map(len, self._not_begun.values()))
        return replace(status, queued=status.queued + self._backlog.held + waiting)

    def shutdown(self) -> None:
        """End the ranks and free their memory. This also happens at exit."""
        self._finalizer()
        if transfer := vars(self).get("transfer"):
            transfer.leave()


def _nth_seed(seed: int, index: int) -> int:
    # -1 means no seed, so give the number that draws the same.
    return (1 << 64) - 1 if seed + index == -1 else seed + index
