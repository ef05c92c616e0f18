"""Updates and sleep on the Triton backend, against a trainer on the CPU."""

from unittest import mock

import pytest

from tests import models
from tests.gpu.apart import interpreted
from tests.gpu.ranks import quick_start

SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.mark.parametrize("family", ["llama3", "gpt_oss"])
@interpreted
def test_a_cpu_trainer_has_a_gpus_logprobs_through_updates_that_keep_its_graphs(tmp_path, family):
    import torch

    from lockstep import SamplingParams, training
    from lockstep.workers.training import twin
    from tests.training.weights import engine, load

    folder = models.write_model(tmp_path, family, intermediate_size=64, **SMALL)
    model = training.match(load(folder))
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    params = SamplingParams(seed=1, temperature=0.8, max_tokens=2, ignore_eos=True)
    settings = {"logprobs_mode": "processed_logprobs", "max_cudagraph_capture_size": 1}
    settings |= {"device": "cuda", "max_model_len": 64, "kv_cache_memory_bytes": 1 << 20}

    def rollout():
        [answer] = llm.generate([[1, 7, 9]], params, use_tqdm=False)[0].outputs
        ids = torch.tensor([[1, 7, 9, *answer.token_ids]])
        scores = training.logprobs(model(ids).logits[:, 2:-1], ids[:, 3:], 0.8)
        assert scores.tolist() == [answer.token_logprobs]
        return scores

    with quick_start(), engine(folder, **settings) as llm:
        runner = llm.llm_engine._deployment._worker.result().runner
        first, graphs, counts = rollout(), runner._graphs, runner.backend.gpu.counts
        first.sum().backward()
        optimiser.step()
        llm.update_weights(model)
        replays = counts["replays"]
        assert rollout().tolist() != first.tolist()
        assert runner._graphs is graphs and counts["replays"] > replays
        llm.sleep()
        assert runner._graphs is None
        llm.wake_up()
        with mock.patch.object(twin, "backend_for", lambda *_: runner.backend):  # as on a GPU
            rollout()
