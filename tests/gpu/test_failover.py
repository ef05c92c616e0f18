"""A stream on a real Ray goes from the CPU to two stages under the Triton interpreter, and back."""

import os
import runpy
import sys
import time
from pathlib import Path

import pytest

HERE = Path(__file__).parent
PROMPT, TOKENS, SEED = [5, 6, 7], 9, 11
DIES_AT = {"cpu": 5, "cuda": 8}  # The first rank on each device to reach that position does.
SITE = """
import sys
if any(word.endswith(("default_worker.py", ".keeper")) for word in sys.orig_argv):
    from tests.gpu.test_failover import install
    for_good = install()
"""


def install():
    """In Ray's processes. A rank notes what it draws tokens at, and dies on cue."""
    stand_in = runpy.run_path(str(HERE / "fake_host/sitecustomize.py"))
    if "lockstep.cluster.on_ray.keeper" in sys.orig_argv:
        return stand_in
    from lockstep.workers.step.runner import Runner
    from lockstep.workers.worker import Worker

    notes, load, start = Path(os.environ["SEATS"]), Worker.__init__, Runner.start

    def load_in_turn(self, setup, *others):
        # A successor waits, or the stream would move back to the quicker CPU too soon.
        while (notes / f"{setup.device} died").exists() and not (notes / "cuda died").exists():
            time.sleep(0.05)
        load(self, setup, *others)
        self.runner.device, self.runner.has_stream = setup.device, False

    def start_or_die(self, step, answer):
        self.has_stream |= any(each.sampling.seed == SEED for each in step.admitted)
        for chunk in step.chunks if self.has_stream else ():
            last, died = chunk.start + chunk.count - 1, notes / f"{self.device} died"
            if last == DIES_AT[self.device] and not died.exists():
                died.touch()
                os._exit(1)
        start(self, step, answer)  # It does not return if the stage before has died.
        if self.has_stream and step.chunks and self._decoder.shard.last:
            with (notes / "backends").open("a") as file:
                print(type(self._backend).__name__, file=file)

    Worker.__init__, Runner.start = load_in_turn, start_or_die
    return stand_in


def stream(engine):
    """The bytes of its text, and the bits of its logprobs, as a client gets them."""
    from lockstep.sampling_params import RequestOutputKind, SamplingParams

    params = SamplingParams(seed=SEED, top_p=0.9, max_tokens=TOKENS, ignore_eos=True, logprobs=2)
    params.repetition_penalty, params.output_kind = 1.2, RequestOutputKind.DELTA
    engine.add_request("stream", PROMPT, params)
    text, scores = "", []
    while engine.has_unfinished_requests():
        for result in engine.step():
            [piece] = result.outputs
            text += piece.text
            for token, each in zip(piece.token_ids, piece.logprobs, strict=True):
                scores.append((token, [(t, p.logprob.hex(), p.rank) for t, p in each.items()]))
    assert len(scores) == TOKENS
    return text.encode(), scores, engine.fingerprint


@pytest.mark.slow
def test_a_stream_that_fails_over_to_triton_and_back_keeps_its_bytes(
    tiny, llm_2, tmp_path, monkeypatch
):
    pytest.importorskip("ray")
    from lockstep import EngineArgs, LLMEngine

    (tmp_path / "sitecustomize.py").write_text(SITE)
    (config := tmp_path / "mixed.yaml").write_text(f"""
        model: {tiny}
        max_model_len: 64
        max_num_seqs: 1
        speculative_config: {{num_speculative_tokens: 0}}
        replicas:
          - {{device: cuda, pipeline_parallel_size: 2, enforce_eager: true}}
          - {{device: cpu, cpus_per_rank: 1, async_scheduling: false}}
    """)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{HERE.parents[1]}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    monkeypatch.setenv("SEATS", str(tmp_path))
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    engine = LLMEngine(EngineArgs.from_config(config))
    try:
        assert stream(engine) == stream(llm_2.llm_engine)
        replicas = engine.status().replicas
    finally:
        engine.shutdown()
    assert [(each.device, each.restarts) for each in replicas] == [("cuda", 1), ("cpu", 1)]
    backends = (tmp_path / "backends").read_text().split()
    assert backends == ["CpuBackend"] * 3 + ["GpuBackend"] * 3 + ["CpuBackend"] * 3
