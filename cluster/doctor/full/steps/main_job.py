"""`LLM(..., device="cuda")` gives one answer, however its steps are run, and it is the CPU's."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lockstep.cluster.doctor.cpu import SMALL_MODEL, cpu_ranks, has_extension, why_not_on_cpu
from lockstep.cluster.doctor.full.case import Context, Result
from lockstep.cluster.doctor.full.rehearsal import later_start
from lockstep.cluster.doctor.full.steps.answers import counting, same_hash, same_numbers
from lockstep.cluster.doctor.full.steps.models import (
    Scored,
    against_transformers,
    shape,
    write_model,
    write_tokenizer,
)
from lockstep.cluster.model import find_model
from lockstep.cluster.settings import Settings
from lockstep.kernels.checks.findings import Finding
from lockstep.kernels.gpu.backend import GpuBackend
from lockstep.scheduler.sampling_params import SamplingParams
from lockstep.workers.model.sharding import Shard
from lockstep.workers.step import graphs

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_ON_A_SLOW_CPU = 4  # short prompts, among which is each way of sampling
_TEXT = (
    "The keeper of the lighthouse wrote down the weather every morning: the wind, the clouds, and "
    "how far out the boats could be seen. After forty years he had 14,610 lines, no two alike. "
    "def total(lines):\n    return sum(len(line) for line in lines)\n"
)
_SAMPLING: list[dict[str, Any]] = [
    {"temperature": 0},
    {"temperature": 0.8, "top_p": 0.9},
    {"temperature": 1, "top_k": 40, "repetition_penalty": 1.2, "prompt_logprobs": 1},
]


def choose_model(context: Context) -> tuple[str, str]:
    """Its folder or name, and what to call it."""
    from huggingface_hub import try_to_load_from_cache

    if context.model:
        return context.model, context.model
    files = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
    cached = [try_to_load_from_cache(REAL_MODEL, name) for name in files]
    if context.mode != "rehearsal" and all(isinstance(path, str) for path in cached):
        return str(Path(str(cached[0])).parent), REAL_MODEL
    sizes = context.size((49152, 1024, 2816, 4, 8, 2, 128), (272, 64, 128, 1, 2, 1, 16))
    source, spec = write_model(context, shape(*sizes) | {"model_type": "llama"})
    write_tokenizer(Path(source.name), spec.vocab_size)
    return source.name, "a checkpoint made from a seed"


def _numbers(results: list[Any]) -> list[float]:
    """Everything that the promise covers."""
    numbers: list[float] = []
    for result in results:
        [output] = result.outputs
        numbers += [*output.token_ids, *output.token_logprobs]
        for table in (*output.logprobs, *(result.prompt_logprobs or [None])[1:]):
            numbers += [n for token, e in table.items() for n in (token, e.logprob, e.rank)]
    return numbers


class _Job:
    def __init__(self, context: Context, model: str) -> None:
        self._context, self._model = context, model
        # The first two fill the cramped cache, and each needs another block as it decodes.
        self._lengths, self._tokens, self._longest = context.size(
            ([63, 1087, 62, 600, 300, 257, 128, 1, *range(5, 25)], 48, 2048), ([63, 62, 1], 4, 72)
        )
        self.params = [
            SamplingParams(
                **_SAMPLING[nth % len(_SAMPLING)],
                seed=nth,
                max_tokens=2 if context.mode == "dry" else self._tokens,
                ignore_eos=True,
                logprobs=2,
            )
            for nth in range(len(self._lengths))
        ]

    def engine(self, **settings: Any) -> Any:
        small = {"max_cudagraph_capture_size": 2, "max_num_seqs": 2, "max_num_batched_tokens": 128}
        return self._context.llm(
            self._model,
            arithmetic=2,
            distributed_executor_backend="uni",
            max_model_len=self._longest,
            **{"device": "cuda"} | self._context.size({}, small) | settings,
        )

    def cramped(self) -> dict[str, Any]:
        """Settings for small chunks, and a cache in which the requests soon run out of room."""
        [needs, *_] = find_model(Settings(model=self._model)).footprints(2)
        size = GpuBackend.block_size
        blocks = -(-(max(self._lengths) + self._tokens) // size)
        return {
            "kv_cache_memory_bytes": blocks * size * needs.kv_bytes_per_token,
            "max_num_batched_tokens": self._context.size(200, 100),
        }

    def answer(self, llm: Any, only: Sequence[int] = ()) -> list[Any]:
        ids = llm.get_tokenizer().encode(_TEXT, add_special_tokens=False)
        only = only or range(len(self._lengths))
        prompts = [
            {"prompt_token_ids": np.resize(np.roll(ids, -7 * nth), self._lengths[nth]).tolist()}
            for nth in only
        ]
        params = [self.params[nth] for nth in only]
        return list(llm.generate(prompts, params, use_tqdm=False, on_error="raise"))

    def against_the_cpu(self, on_gpu: list[Any], fingerprint: str) -> Iterator[Result]:
        spec = find_model(Settings(model=self._model)).spec
        if why := why_not_on_cpu(spec):
            yield why
            return
        only = list(range(len(on_gpu)))
        if not has_extension() or Shard(spec).weight_bytes > SMALL_MODEL:
            only = [nth for nth in only if self._lengths[nth] < 64][:_ON_A_SLOW_CPU]
        yield f"the CPU answers {len(only)} of the {len(on_gpu)} prompts"
        with cpu_ranks(), self.engine(device="cpu", enforce_eager=True) as llm:
            yield Finding("fingerprint", llm.fingerprint == fingerprint, f"CPU: {llm.fingerprint}")
            on_cpu = self.answer(llm, only)
        yield same_hash(_numbers([on_gpu[nth] for nth in only]), _numbers(on_cpu))


def run(context: Context) -> Iterator[Result]:
    model, name = choose_model(context)
    job = _Job(context, model)
    with (
        job.engine() as llm,
        counting(graphs._Graph, "forward") as replays,
        counting(graphs.Feed, "into") as fed,
    ):
        yield f"{name} has started as {(fingerprint := llm.fingerprint)}"
        together = job.answer(llm)
        wanted = _numbers(together)
        yield f"its first answer is {together[0].outputs[0].text!r}"
        yield Finding("graphs", replays.call_count > 0, f"{replays.call_count} steps replayed one")
        detail = f"{fed.call_count} steps were launched before the host had their tokens"
        yield Finding("two steps in flight", fed.call_count > 0, detail)
        yield same_numbers("again, with the prefix cache", wanted, _numbers(job.answer(llm)))
        alone = []
        for nth in range(len(together)):
            llm.reset_prefix_cache()
            alone += job.answer(llm, [nth])
        yield same_numbers("each alone", wanted, _numbers(alone))

    if context.mode != "dry":
        yield from job.against_the_cpu(together, fingerprint)
    texts = [
        Scored(result.prompt_token_ids + output.token_ids, output.token_logprobs)
        for result in together
        for output in result.outputs
    ]
    routed = find_model(Settings(model=model)).spec.mixture is not None
    yield against_transformers(context, model, texts, routed)

    plain = {"enforce_eager": True, "async_scheduling": False}
    drafts = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}}
    for how, settings in (("without graphs", plain), ("with drafts", drafts)):
        with later_start(context), job.engine(**job.cramped() | settings) as llm:
            got, preempted = _numbers(job.answer(llm)), llm.llm_engine.status().preemptions
        yield same_numbers(f"{how}, in chunks, through preemption", wanted, got)
        yield Finding(f"{how}: preemption", preempted > 0, f"it happened {preempted} times")
