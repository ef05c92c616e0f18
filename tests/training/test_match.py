"""A matched model's logprobs are the engine's, and its gradient is transformers'."""

import copy
import functools
import inspect
import os
import runpy
import signal
from pathlib import Path

import pytest
import torch

from lockstep import SamplingParams, training
from tests import models
from tests.training.weights import engine, load, nudged, saved

PROMPTS = [[1, *range(5, 75)], [1, 9, 8], [1, *range(200, 230)]]
GRPO = Path(__file__).parents[2] / "scripts/grpo.py"


def rollouts(folder, temperature=0.7, **settings):
    params = SamplingParams(seed=1, max_tokens=9, ignore_eos=True, temperature=temperature)
    with engine(folder, **{"logprobs_mode": "processed_logprobs"} | settings) as llm:
        results = llm.generate(PROMPTS, params, use_tqdm=False, on_error="raise")
    return [
        (r.prompt_token_ids + r.outputs[0].token_ids, r.outputs[0].token_logprobs) for r in results
    ]


def batched(sequences, form):
    """The model's arguments, and each sequence's row and end."""
    longest = max(map(len, sequences))
    if form == "packed":
        ends = torch.tensor(list(map(len, sequences))).cumsum(0).tolist()
        positions = [at for sequence in sequences for at in range(len(sequence))]
        inputs = {"input_ids": [[t for s in sequences for t in s]], "position_ids": [positions]}
        return {k: torch.tensor(v) for k, v in inputs.items()}, [(0, end) for end in ends]
    ids = torch.zeros(len(sequences), longest, dtype=torch.long)
    mask, ends = torch.zeros_like(ids), []
    for row, sequence in enumerate(sequences):
        begin = (longest - len(sequence)) * (form == "left")
        ends.append((row, end := begin + len(sequence)))
        ids[row, begin:end], mask[row, begin:end] = torch.tensor(sequence), 1
    return {"input_ids": ids, "attention_mask": mask}, ends


def trainers(model, made, form="left", temperature=0.7, score=training.logprobs):
    inputs, ends = batched([tokens for tokens, _ in made], form)
    every = score(model(**inputs).logits[:, :-1], inputs["input_ids"][:, 1:], temperature)
    return torch.stack([every[row, end - 10 : end - 1] for row, end in ends])


def plain_logprobs(logits, tokens, temperature):
    return (logits / temperature).log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


def gradient(model, scores):
    model.zero_grad()
    (scores * torch.linspace(-1, 2, scores.numel()).view_as(scores)).sum().backward()
    of_text = [(name, p) for name, p in model.named_parameters() if "vision" not in name]
    return {name: p.grad.flatten().double() for name, p in of_text}


cosine = functools.partial(torch.cosine_similarity, dim=0, eps=0)


@pytest.mark.parametrize("family", models.FAMILIES | models.LATER_FAMILIES | models.HYBRID_FAMILIES)
def test_every_family_has_the_engines_bits_and_transformers_gradient(family_model, family):
    folder = family_model(family)
    made, model, plain = rollouts(folder), training.match(load(folder)), load(folder)
    wanted = gradient(plain, trainers(plain, made, "right", score=plain_logprobs))
    # That one's logprobs are the furthest from float32's: its random routers often nearly tie.
    least = 0.995 if family == "qwen3_5_moe" else 0.998
    for form in ("left", "right", "packed"):
        if form == "packed" and model.lockstep_twin.is_recurrent:
            with pytest.raises(ValueError, match=r"for qwen3_\w+ with packed sequences"):
                trainers(model, made, form)
            with torch.no_grad():
                assert trainers(model, made, form).tolist() == [own for _, own in made]
            continue
        scores = trainers(model, made, form)
        assert scores.tolist() == [logprobs for _, logprobs in made]
        got = gradient(model, scores)
        assert cosine(torch.cat([*got.values()]), torch.cat([*wanted.values()])) > least
        for name, own in got.items():  # A bias on all keys has no gradient but noise.
            assert wanted[name].norm() < 1e-4 or cosine(own, wanted[name]) > 0.97, name
    assert trainers(plain, made, score=plain_logprobs).tolist() != scores.tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_master_weights_checkpointing_and_autocast_change_no_bit(tiny, tmp_path, dtype):
    model = nudged(tiny, dtype=dtype)
    made = rollouts(saved(model, tmp_path))
    training.match(model).train().gradient_checkpointing_enable()
    with torch.autocast("cpu", torch.bfloat16):
        scores = trainers(model, made, "packed")
    assert scores.tolist() == [logprobs for _, logprobs in made]
    assert all(own.any() for own in gradient(model, scores).values())
    with torch.inference_mode():
        assert trainers(model, made).tolist() == scores.tolist()


@pytest.mark.parametrize(
    ("temperature", "settings", "given"),
    [(0.7, {"logprobs_mode": "raw_logprobs"}, 1), (0, {}, 0), (1.3, {"quantization": "int8"}, 1.3)],
)
def test_other_settings(tmp_path, temperature, settings, given):
    folder = models.write_model(tmp_path, hidden_size=96, intermediate_size=256)
    made = rollouts(folder, temperature, **settings)
    model = training.match(load(folder), settings.get("quantization"))
    assert trainers(model, made, temperature=given).tolist() == [own for _, own in made]


def test_any_change_of_a_weight_is_followed_and_a_copy_keeps_its_own(tiny, tmp_path):
    model, before = training.match(load(tiny)), rollouts(tiny)
    reference = copy.deepcopy(model)
    model.model.layers[1].mlp.up_proj.weight.data[7] *= 2  # torch does not count this as a change.
    after = rollouts(saved(model, tmp_path))
    assert trainers(model, after).tolist() == [own for _, own in after]
    assert trainers(reference, before).tolist() == [own for _, own in before] != after


def test_the_call_is_still_transformers(family_model):
    folder, ids = family_model("mixtral"), torch.tensor([PROMPTS[0]])
    model, plain = training.match(training.match(load(folder))), load(folder)
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)
    options = {"labels": ids, "output_router_logits": True}
    got, wanted = model(ids, **options), plain(ids, **options)
    assert got.keys() == wanted.keys() - {"past_key_values", "cache"} and type(got) is type(wanted)
    assert got.loss.item() == pytest.approx(wanted.loss.item(), abs=0.02)
    assert got.loss - model(ids, labels=ids).loss > 0
    for keep, columns in ((2, [69, 70]), (torch.tensor([3, 0]), [3, 0])):
        [kept] = model(ids, logits_to_keep=keep, return_dict=False)
        assert torch.equal(kept, got.logits[:, columns])


def test_padding_within_a_row_is_skipped(tiny):
    model, ids = training.match(load(tiny)), torch.tensor([[0, 1, 5, 0, 0, 6, 7, 0]])
    logits = model(ids, attention_mask=ids != 0).logits
    assert torch.equal(logits[ids != 0], model(torch.tensor([[1, 5, 6, 7]])).logits[0])


def test_an_overflow_spoils_only_the_rest_of_its_own_sequence(tiny):
    model = training.match(load(tiny))
    model.model.embed_tokens.weight.data[99] = torch.inf
    logits = model(torch.tensor([[1, 99, 5], [1, 4, 5]])).logits
    assert logits.isnan().any(-1).tolist() == [[False, True, True], [False] * 3]


IDS = torch.tensor([[1, 5, 6, 7]])


@pytest.mark.parametrize(
    ("inputs", "named"),
    [
        ({"input_ids": None, "inputs_embeds": torch.zeros(1, 4, 48)}, "inputs_embeds"),
        ({"attention_mask": torch.ones(1, 1, 4, 4)}, "attention_mask"),
        ({"position_ids": torch.tensor([[0, 1, 3, 4]])}, "position_ids"),
        ({"past_key_values": ()}, "past_key_values"),
        ({"cu_seq_lens_q": torch.tensor([0, 2, 4])}, "cu_seq_lens_q"),
        ({"input_ids": IDS * 100}, "0 to 271"),
        ({"input_ids": IDS.repeat(1, 300)}, "the context is 1024"),
    ],
)
def test_a_call_that_cannot_be_matched_is_refused(tiny, inputs, named):
    with pytest.raises(ValueError, match=named):
        training.match(load(tiny))(**{"input_ids": IDS} | inputs)


def test_a_model_that_cannot_be_matched_is_refused(tiny):
    with pytest.raises(ValueError, match="attention_dropout"):
        training.match(load(tiny, attention_dropout=0.1)).train()(IDS)
    with pytest.raises(ValueError, match="causal language model"):
        training.match(load(tiny).model)
    model = training.match(load(tiny))
    model.model.layers[0].mlp.up_proj.lora_A = torch.nn.Linear(2, 2)
    with pytest.raises(ValueError, match="PEFT"):
        model(IDS)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ((torch.zeros(2, 9).bfloat16(), [1, 2]), "float32"),
        ((torch.zeros(2, 9), [1]), "shape"),
        ((torch.zeros(2, 9), [1, -100]), "0 to 8"),
        ((torch.zeros(2, 9), [1, 2], float("nan")), "temperature"),
    ],
)
def test_logprobs_refuses(arguments, named):
    with pytest.raises(ValueError, match=named):
        training.logprobs(*arguments)


def test_the_gradient_of_logprobs_with_a_temperature_for_each_row():
    logits = torch.randn(2, 3, 9, generator=torch.Generator().manual_seed(0), requires_grad=True)
    tokens, temperatures = torch.tensor([[1, 2, 3], [8, 0, 0]]), torch.tensor([[0.5], [2]])
    got = training.logprobs(logits, tokens, temperatures)
    wanted = plain_logprobs(logits, tokens, temperatures[..., None])
    grads = [torch.autograd.grad(own.square().sum(), logits)[0] for own in (got, wanted)]
    torch.testing.assert_close(*grads)


def _ddp_rank(rank, folder, store, made):
    from torch.distributed.fsdp import fully_shard

    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    alone = training.match(load(folder))
    each = [gradient(alone, trainers(alone, [own])) for own in made[:2]]
    model = training.match(torch.nn.parallel.DistributedDataParallel(load(folder)))
    for _ in range(2):  # The second fails if a parameter got no gradient in the first.
        scores = trainers(model, [made[rank]])
        assert scores.tolist() == [made[rank][1]]
        for name, own in gradient(model.module, scores).items():
            torch.testing.assert_close(own.float(), (each[0][name] + each[1][name]).float() / 2)
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    fully_shard(alone.model.layers[0], mesh=mesh)
    for call in (training.match, lambda sharded: sharded(IDS)):
        with pytest.raises(ValueError, match="FSDP"):
            call(alone)
    torch.distributed.destroy_process_group()


def test_ddp_works_and_fsdp_is_refused(family_model, tmp_path):
    folder = family_model("qwen3_moe")
    torch.multiprocessing.spawn(_ddp_rank, (folder, tmp_path / "store", rollouts(folder)), 2)


@pytest.mark.parametrize(("family", "ranks"), [("llama3", 2), ("granitemoe", 1)])
def test_the_grpo_example_is_on_policy_and_repeats(request, family_model, family, ranks):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    folder, train, ends = family_model(family), runpy.run_path(GRPO)["train"], []
    for size in (ranks, 1):
        with engine(folder, tensor_parallel_size=size, logprobs_mode="processed_logprobs") as llm:
            seen = {llm.fingerprint}
            for done, (_, ratios) in enumerate(train(llm, load(folder), 4, 1e-2), 1):
                assert (ratios == 1).all()
                seen.add(llm.fingerprint)
                if size > 1 and done == 2:
                    os.kill(llm.llm_engine.status().replicas[0].ranks[1].pid, signal.SIGKILL)
            assert len(seen) == 5 and llm.llm_engine.status().replicas[0].restarts == size - 1
            ends.append(llm.fingerprint)
    assert ends[0] == ends[1]
