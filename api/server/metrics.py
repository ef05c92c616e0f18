"""Prometheus metrics. Those named vllm: mean what they do in vLLM, so its dashboards work."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    Info,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from lockstep.api.outputs import RequestOutput
from lockstep.cluster.fleet.status import Status

_SECONDS = [scale * 10.0**power for power in range(-3, 4) for scale in (1, 2.5, 5)]
_TOKENS = [scale * 10**power for power in range(6) for scale in (1, 2, 5)]


class _ClusterCollector(Collector):
    def __init__(self, model: str, status: Callable[[], Status]) -> None:
        self._model, self._status = model, status

    def collect(self) -> Iterator[Metric]:
        status, gauge, counter = self._status(), GaugeMetricFamily, CounterMetricFamily
        replicas, audits = status.replicas, status.audits
        # The load is as of a replica's last step, so it may count requests that have left since.
        running = sum(min(replica.running, replica.requests) for replica in replicas)
        waiting = status.queued + sum(replica.requests for replica in replicas) - running
        kv_usage = sum(replica.kv_usage for replica in replicas) / len(replicas)
        serving = sum(replica.state == "serving" for replica in replicas)
        restarts = sum(replica.restarts for replica in replicas)
        avoided = len({host.node for host in status.avoided})  # Two devices may avoid one host.
        for kind, name, help, value in (
            (gauge, "vllm:num_requests_running", "Answers that are being computed.", running),
            (gauge, "vllm:num_requests_waiting", "Answers that wait for their turn.", waiting),
            (gauge, "vllm:kv_cache_usage_perc", "Share of the KV cache in use, 0 to 1.", kv_usage),
            (counter, "vllm:num_preemptions", "Answers set aside for room.", status.preemptions),
            (gauge, "lockstep:replicas_serving", "Replicas that can serve.", serving),
            (gauge, "lockstep:hosts_avoided", "Hosts found at fault.", avoided),
            (counter, "lockstep:mismatches", "Steps on which ranks differed.", status.mismatches),
            (counter, "lockstep:restarts", "Restarts of a replica after a fault.", restarts),
            (counter, "lockstep:audits", "Answers that were computed again.", audits.done),
            (counter, "lockstep:audit_mismatches", "Those that came out otherwise.", audits.failed),
            (
                counter,
                "lockstep:audits_skipped",
                "Those that were due and not done.",
                audits.skipped,
            ),
        ):
            family = kind(name, help, labels=["model_name"])
            family.add_metric([self._model], value)
            yield family
        help = "Share of the cache that answers hold, by its kind. A shared page counts for each."
        family = gauge("lockstep:cache_usage_perc", help, labels=["model_name", "kind"])
        for name in dict.fromkeys(name for own in replicas for name in own.kv_usage_by_kind):
            total = sum(own.kv_usage_by_kind.get(name, 0) for own in replicas)
            family.add_metric([self._model, name], total / len(replicas))
        yield family


@dataclass(slots=True)
class _Timing:
    first: float
    last: float
    prefill: float
    tokens: int = 0


class Metrics:
    def __init__(self, model: str, status: Callable[[], Status]) -> None:
        self.registry = registry = CollectorRegistry()
        self._model = model
        registry.register(_ClusterCollector(model, status))
        ProcessCollector(registry=registry)

        def counter(name: str, help: str, *labels: str) -> Counter:
            family = Counter(name, help, ["model_name", *labels], registry=registry)
            return family if labels else family.labels(model)

        def histogram(name: str, help: str) -> Histogram:
            buckets = _SECONDS if name.endswith("seconds") else _TOKENS
            family = Histogram(name, help, ["model_name"], registry=registry, buckets=buckets)
            return family.labels(model)

        self.prompt_tokens = counter("vllm:prompt_tokens", "Tokens of prompts.")
        self.generated_tokens = counter("vllm:generation_tokens", "Tokens generated.")
        self.prefix_queries = counter("vllm:prefix_cache_queries", "Prompt tokens looked up.")
        self.prefix_hits = counter("vllm:prefix_cache_hits", "Prompt tokens found in the cache.")
        self._finished = counter("vllm:request_success", "Answers ended.", "finished_reason")
        self._errors = counter("lockstep:error_responses", "Errors sent to clients.", "status")
        self.first_token = histogram("vllm:time_to_first_token_seconds", "Arrival to first token.")
        self.between_tokens = histogram("vllm:inter_token_latency_seconds", "Between two outputs.")
        self.per_token = histogram(
            "vllm:request_time_per_output_token_seconds", "An answer's mean time for a token."
        )
        self.latency = histogram("vllm:e2e_request_latency_seconds", "Arrival to last token.")
        self.queue_time = histogram("vllm:request_queue_time_seconds", "Arrival to first step.")
        self.prefill_time = histogram(
            "vllm:request_prefill_time_seconds", "From then to first token."
        )
        self.decode_time = histogram("vllm:request_decode_time_seconds", "First token to last.")
        self.inference_time = histogram(
            "vllm:request_inference_time_seconds", "First step to last token."
        )
        self.prompt_length = histogram("vllm:request_prompt_tokens", "A prompt's tokens.")
        self.answer_length = histogram("vllm:request_generation_tokens", "An answer's tokens.")

    def name_model(self, arithmetic: int, fingerprint: Callable[[], str]) -> None:
        info = Info("lockstep:model", "What the bits depend on.", registry=self.registry)
        fixed = {"model_name": self._model, "arithmetic": str(arithmetic)}
        self._name_model: Callable[[], None] = lambda: info.info(
            fixed | {"fingerprint": fingerprint()}
        )

    def latest(self) -> bytes:
        self._name_model()
        return generate_latest(self.registry)

    def finished(self, reason: str, count: int = 1) -> None:
        self._finished.labels(self._model, reason).inc(count)

    def error(self, status: int) -> None:
        self._errors.labels(self._model, status).inc()


@dataclass(slots=True)
class Timer:
    """Follows the deltas of one HTTP request's answers."""

    metrics: Metrics
    arrival: float
    finished: int = 0
    _prompts: set[str] = field(default_factory=set)
    _answers: dict[tuple[str, int], _Timing] = field(default_factory=dict)

    def observe(self, result: RequestOutput) -> None:
        metrics, now = self.metrics, time.monotonic()
        if result.request_id not in self._prompts:
            self._prompts.add(result.request_id)
            metrics.prompt_tokens.inc(length := len(result.prompt_token_ids))
            metrics.prompt_length.observe(length)
            metrics.prefix_queries.inc(length)
            metrics.prefix_hits.inc(result.num_cached_tokens)
        for output in result.outputs:
            if answer := self._answers.get(key := (result.request_id, output.index)):
                metrics.between_tokens.observe(now - answer.last)
            else:
                answer = self._answers[key] = _Timing(now, now, output.prefill_seconds)
                metrics.first_token.observe(now - self.arrival)
            answer.last, answer.tokens = now, answer.tokens + len(output.token_ids)
            metrics.generated_tokens.inc(len(output.token_ids))
            if output.finish_reason:
                self.finished += 1
                metrics.finished(output.finish_reason)
                metrics.latency.observe(now - self.arrival)
                metrics.queue_time.observe(max(answer.first - self.arrival - answer.prefill, 0))
                metrics.prefill_time.observe(answer.prefill)
                metrics.decode_time.observe(now - answer.first)
                metrics.inference_time.observe(now - answer.first + answer.prefill)
                metrics.answer_length.observe(answer.tokens)
                if answer.tokens > 1:
                    metrics.per_token.observe((now - answer.first) / (answer.tokens - 1))
