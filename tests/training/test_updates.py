"""An update gives what loading its weights from disk would, or leaves everything as it was."""

import asyncio
import gc
import os
import shutil
import signal

import psutil
import pytest
import torch

from lockstep import AsyncLLM, EngineArgs, SamplingParams
from lockstep.cluster.weights.link import WeightServer, open_remote
from lockstep.workers.loading import versions
from lockstep.workers.worker import Worker
from tests import models
from tests.bits import digests
from tests.training.weights import PARAMS, PROMPTS, answers, engine, from_disk, load, nudged, saved

LONG = SamplingParams(seed=3, max_tokens=300, ignore_eos=True)


@pytest.mark.parametrize(
    ("family", "dtype", "settings"),
    [
        ("llama3", torch.float32, {}),
        ("llama-biased", torch.float16, {}),
        ("qwen3", torch.float32, {"arithmetic": 1}),
        ("gemma2", torch.bfloat16, {"arithmetic": 1}),
        *((family, torch.float32, {}) for family in models.EXPERT_FAMILIES),
    ],
)
def test_pairs_and_paths_give_the_bits_and_fingerprint_of_the_disk(
    family_model, tmp_path, caplog, family, dtype, settings
):
    folder = family_model(family)
    model = nudged(folder, dtype=dtype)
    wanted = from_disk(model, tmp_path, **settings)
    with engine(folder, **settings) as llm:
        first = answers(llm)
        source = model.state_dict() if family == "glm4_moe" else model.named_parameters()
        assert llm.update_weights(source) == wanted[1]
        assert answers(llm) == wanted and wanted[0] != first[0]
        llm.update_weights(folder / "model.safetensors")
        assert answers(llm) == first
        llm.update_weights(tmp_path)
        assert answers(llm) == wanted
        assert llm.verify(llm.generate("receipt", PARAMS, use_tqdm=False))[0]
    assert caplog.text.count("arithmetic=2") == (settings.get("arithmetic") == 1)


def test_other_types_wrappers_and_a_value_that_would_round_twice(tiny, tmp_path):
    model = nudged(tiny)
    model.model.norm.weight.data[0] = 2.0**-50 * (1 - 2.0**-12)
    wanted = from_disk(model, tmp_path)
    pairs = list(model.named_parameters())
    with engine(tiny) as llm:
        for source in (
            model,
            [(f"module._orig_mod.{name}", tensor.double()) for name, tensor in pairs],
            {name: tensor.detach().t().contiguous().t().numpy() for name, tensor in pairs},
        ):
            assert llm.update_weights(source) == wanted[1]


def dies_halfway(pairs):
    yield from pairs[:5]
    raise ConnectionError("the sender died")


def with_value(value, dtype=torch.float32):
    return lambda p: [
        *p[:-1],
        (p[-1][0], p[-1][1].to(dtype).index_fill(0, torch.tensor(271), value)),
    ]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda p: p[:3] + p[4:], r"v_proj.weight is missing from the update"),
        (lambda p: [], "is missing from the update, with 20 more"),
        (lambda p: [(p[0][0], p[0][1][1:]), *p[1:]], r"embed_tokens.weight has shape \[271, 48\]"),
        (with_value(torch.nan), "lm_head.weight has a value that is not finite"),
        (with_value(-torch.inf, torch.float16), "not finite"),
        (with_value(2.0**40), r"2\^40 or more"),
        (lambda p: [*p, p[2]], "already has"),
        (lambda p: [*p, ("v_head.weight", p[0][1])], "v_head.weight, which config.json does not"),
        (lambda p: [(p[0][0], p[0][1].long())], "floating-point"),
        (lambda p: [(p[0][0], p[0][1].to("meta"))], "meta device"),
        (lambda p: [("base_model.model.lm_head.weight", p[0][1])], "PEFT"),
        (lambda p: [tensor for _, tensor in p], r"must be \(name, tensor\) pairs"),
        (lambda p: None, "must be a path or"),
        (lambda p: "", "there is no checkpoint"),
        (dies_halfway, "the sender died"),
    ],
)
@pytest.mark.parametrize("which", ["llm", "llm_2"])
def test_a_bad_update_names_its_cause_and_changes_nothing(request, tiny, which, spoil, cause):
    llm = request.getfixturevalue(which)
    before = answers(llm)
    with pytest.raises((ValueError, ConnectionError), match=cause):
        llm.update_weights(spoil(list(nudged(tiny).named_parameters())))
    assert answers(llm) == before


def test_what_else_is_refused(family_model, tmp_path):
    folder = family_model("llama3")
    with engine(folder, weight_staging_dir=str(tmp_path / "staging")) as llm:
        before = answers(llm)
        with pytest.raises(ValueError, match="set weight_staging_dir"):
            llm.update_weights(folder)
        (tmp_path / "staging").mkdir()
        state = load(folder).state_dict()
        with pytest.raises(ValueError, match="does not tie lm_head"):
            llm.update_weights(state | {"lm_head.weight": state["lm_head.weight"] * 2})
        other = shutil.copytree(folder, tmp_path / "other")
        models.edit_json(other / "config.json", rms_norm_eps=0.5)
        with pytest.raises(ValueError, match="differs in norm_eps"):
            llm.update_weights(other)
        with pytest.raises(ValueError, match="mode must be"):
            llm.update_weights(folder, "keep")
        assert answers(llm) == before
    with engine(family_model("glm4_moe")) as llm, pytest.raises(ValueError, match="state_dict"):
        llm.update_weights(load(family_model("glm4_moe")).named_parameters())


@pytest.mark.parametrize("mode", ["wait", "abort"])
def test_running_requests_finish_on_the_old_weights_or_are_aborted(tiny, mode):
    with engine(tiny) as llm:
        [whole], old = llm.generate(PROMPTS[0], LONG, use_tqdm=False), llm.fingerprint
        stepped = llm.llm_engine
        stepped.add_request("running", PROMPTS[0], LONG)
        stepped.step()
        assert stepped.update_weights(nudged(tiny), mode) != old
        outputs = []
        while stepped.has_unfinished_requests():
            outputs += stepped.step()
    [answer] = outputs[-1].outputs
    assert {output.fingerprint for output in outputs} == {old}
    assert answer.finish_reason == {"wait": "length", "abort": "abort"}[mode]
    assert answer.token_logprobs == whole.outputs[0].token_logprobs[: len(answer.token_ids)]


def test_an_interrupted_load_is_taken_up_again(tiny, tmp_path, monkeypatch):
    model = nudged(tiny)
    wanted = from_disk(model, tmp_path)

    def interrupt(worker):
        monkeypatch.undo()
        raise KeyboardInterrupt

    with engine(tiny) as llm:
        monkeypatch.setattr(Worker, "_model_result", interrupt)
        with pytest.raises(KeyboardInterrupt):
            llm.update_weights(model)
        assert answers(llm) == wanted


def test_sleep_frees_the_weights_and_an_update_needs_no_rank(tiny, tmp_path):
    model, folder = nudged(tiny), shutil.copytree(tiny, tmp_path / "own")
    wanted = from_disk(model, tmp_path / "new")
    with engine(folder, enable_sleep_mode=True) as llm:
        first, worker = answers(llm), llm.llm_engine._deployment._worker.result()
        llm.sleep()
        assert llm.is_sleeping() and not worker.decoder.weights.blocks + worker.decoder.caches
        with pytest.raises(ValueError, match="asleep"):
            answers(llm)
        assert llm.wake_up() and answers(llm) == first
        llm.sleep(2)
        saved(nudged(tiny, 2), folder)
        with pytest.raises(ValueError, match="have changed since they were loaded"):
            llm.wake_up()
        llm.sleep(2)
        assert not llm.wake_up(["weights"])
        llm.update_weights(model)
        assert llm.wake_up(["kv_cache"]) and answers(llm) == wanted
        with pytest.raises(ValueError, match="tags must be"):
            llm.wake_up(["all"])


def test_a_hundred_updates_leak_nothing(tiny):
    process, versions = psutil.Process(), [dict(nudged(tiny, n).named_parameters()) for n in (1, 2)]
    with engine(tiny) as llm:

        def after(updates):
            for nth in range(updates):
                llm.update_weights(versions[nth % 2])
                llm.generate(PROMPTS[1], SamplingParams(max_tokens=2), use_tqdm=False)
            return process.num_fds(), process.num_threads(), process.memory_info().vms >> 26

        gc.collect()
        gc.disable()  # Memory must go at once, and not at some later collection.
        try:
            assert all(
                a >= b - slack for a, b, slack in zip(after(4), after(100), (0, 0, 1), strict=True)
            )
        finally:
            gc.enable()


@pytest.mark.parametrize("kind", ["gpt_oss", "int4", "awq"])
def test_a_rank_on_another_host_fetches_only_its_shard(
    family_model, format_model, tmp_path, monkeypatch, kind
):
    from msgspec.structs import replace

    from lockstep.cluster.weights import link
    from lockstep.scheduler.messages import Holding
    from tests.threaded import ThreadedRanks

    settings, folder = {}, format_model(kind) if kind == "awq" else family_model("gpt_oss")
    if kind == "int4":
        folder = models.write_model(tmp_path, hidden_size=96, intermediate_size=512)
        settings = {"quantization": kind}
    with engine(folder, **settings) as llm:
        staging, wanted = llm.llm_engine.new_staging(), llm.llm_engine.identity.model_result
    staging.add_checkpoint(folder)
    server, version, sent = WeightServer("127.0.0.1"), staging.finish(), []
    staged = replace(server.offer(version), stamp=())
    monkeypatch.setattr(link, "_received", lambda a, own=link._received: sent.append(a) or own(a))

    def worker(*arguments):
        return Worker(*arguments, lambda staged: open_remote(staged, 10))

    ranks = ThreadedRanks(folder, 2, arithmetic=2, worker=worker, **settings)
    assert ranks.hold(Holding(1, staged)) == [wanted] * 2
    whole = sum(entry.values.nbytes for entry in version.read().entries)
    assert kind == "awq" or whole <= sum(len(array[2]) for array in sent) < 1.3 * whole
    with pytest.raises(ValueError, match="a later update"):
        versions.open_version(
            None, None, 2, replace(staged, digest=""), lambda s: open_remote(s, 10)
        )
    server.close()


def test_replicas_change_together_under_load_and_recover_with_the_new_weights(tiny, tmp_path):
    sources = [saved(nudged(tiny, seed), tmp_path / str(seed)) for seed in (1, 2)]
    truth = {}
    for folder in (tiny, *sources):
        with engine(folder) as llm:
            truth[llm.fingerprint] = digests(llm.generate(PROMPTS[0], LONG, use_tqdm=False))
    old, second, third = truth

    async def main(llm):
        names, seen = map(str, range(10**6)), []

        async def ask(begun=None):
            async for result in llm.generate(PROMPTS[0], LONG, next(names)):
                if begun and not result.finished:
                    begun.set()
            assert digests([result]) == truth[result.fingerprint]
            return result.fingerprint

        async def keep_asking():
            while True:
                seen.append(await ask())

        clients = [asyncio.create_task(keep_asking()) for _ in range(4)]
        while not seen:
            await asyncio.sleep(0.01)
        assert await llm.update_weights(sources[0]) == second == await ask()
        for client in clients:
            assert client.cancel()
        assert seen == sorted(seen, key=list(truth).index) and seen[0] == old

        kept = asyncio.create_task(ask(begun := asyncio.Event()))
        await begun.wait()
        await llm.pause_generation(mode="keep")
        later = asyncio.create_task(ask())
        os.kill(llm.status().replicas[0].ranks[1].pid, signal.SIGKILL)
        await llm.update_weights(sources[1])
        assert await kept == second and await llm.is_paused() and not later.done()
        shutil.rmtree(sources[1])
        await llm.resume_generation()
        assert await later == third

        while any(replica.state != "serving" for replica in llm.status().replicas):
            await asyncio.sleep(0.1)
        await llm.sleep()
        asleep = [asyncio.create_task(ask()) for _ in range(6)]
        assert await llm.wake_up() and set(await asyncio.gather(*asleep)) == {third}
        assert [replica.restarts for replica in llm.status().replicas] == [1, 0]
        assert not llm.status().avoided

    replicas = [{"pipeline_parallel_size": 2}, {"enable_prefix_caching": False}]
    llm = AsyncLLM(EngineArgs(tiny, device="cpu", arithmetic=2, cpus_per_rank=1, replicas=replicas))
    try:
        asyncio.run(asyncio.wait_for(main(llm), 200))
    finally:
        llm.shutdown()
