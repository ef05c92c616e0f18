"""The sampler, from a request's parameters to its token, against the reference."""

import numpy as np
import pytest

from lockstep.kernels.checks.sampler import check_sampler
from lockstep.kernels.reference.sampler import logprobs as logprobs_of
from lockstep.kernels.reference.sampler import philox
from lockstep.kernels.sampling import NOT_FINITE, NOTHING_TO_DRAW
from lockstep.scheduler.messages import Admission, Chunk, Sampling
from lockstep.scheduler.seeds import prompt_key
from lockstep.workers.step.sequence import Sequence, sample_batch
from tests.kernels import reference as ref


def batch_of(requests, width):
    rows = []
    for sampling, prompt, output in requests:
        sequence = Sequence(Admission(0, prompt + output, len(prompt), sampling), width)
        rows.append((sequence, Chunk(0, 0, 0, 0, []), len(prompt + output) - 1))
    return sample_batch(rows, width)


def random_request(rng, width):
    def ids(count, below=width):
        return rng.integers(0, below, count).tolist()

    options = {
        "temperature": rng.choice([0, 0.05, 0.7, 3]).item(),
        "top_p": rng.choice([1e-30, 0.3, 0.9, 0.999999]).item(),
        "top_k": int(rng.integers(1, 2 * width)),
        "min_p": rng.choice([1e-9, 0.1, 1]).item(),
        "repetition_penalty": rng.choice([0.5, 1.3]).item(),
        "frequency_penalty": rng.uniform(-2, 2),
        "presence_penalty": rng.uniform(-2, 2),
        "logit_bias": tuple({t: rng.choice([-np.inf, -2, 6]).item() for t in ids(5)}.items()),
        "allowed_token_ids": tuple(ids(rng.integers(1, 30))),
        "bad_words": tuple(tuple(ids(n, 3)) for n in (1, 2, 2, 3)),
        "min_tokens": 4,
    }
    chosen = {name: value for name, value in options.items() if rng.random() < 0.35}
    seed, vocabulary = int(rng.integers(2**64, dtype=np.uint64)), max(1, width - ids(1, 3)[0])
    sampling = Sampling(seed, 99, vocabulary, eos_token_ids=(0,), logprobs=ids(1, 8)[0], **chosen)
    return sampling, ids(5), ids(4) * ids(1, 3)[0] + ids(ids(1, 3)[0], 3)


@pytest.mark.parametrize("rng", range(12), indirect=True)
def test_against_the_reference(backends, rng):
    width = int(rng.choice([3, 17, 100, 1100]))
    logits = np.float32(rng.normal(size=(24, width)) * rng.choice([0.01, 1, 4, 40], (24, 1)))
    logits[::3] = np.round(logits[::3])  # Many ties.
    requests = [random_request(rng, width) for _ in logits]
    results = [backend.sample(logits, batch_of(requests, width)) for backend in backends]
    for row, (sampling, prompt, output) in enumerate(requests):
        token = ref.draw(logits[row], sampling, prompt, output, prompt_key(prompt))
        logprobs, order = logprobs_of(logits[row]), ref.ranking(logits[row, : sampling.vocabulary])
        best = order[: sampling.logprobs]
        for samples in results:
            assert samples.tokens[row] == (NOTHING_TO_DRAW if token is None else token)
            if token is not None:
                assert samples.logprobs[row].tobytes() == logprobs[token].tobytes()
                assert samples.ranks[row] == order.index(token) + 1
                assert samples.top_tokens[row, : len(best)].tolist() == best
                assert samples.top_logprobs[row, : len(best)].tobytes() == logprobs[best].tobytes()


@pytest.mark.parametrize(("width", "rows"), [(3, 50), (77, 100), (128256, 16)])
def test_the_reference_that_checks_gpus_gives_the_cpus_bits(backends, width, rows):
    assert (finding := check_sampler(backends[0], width, rows)).passed, finding


def test_the_references_philox_gives_random123s_published_vectors():
    assert philox((0,) * 4, (0, 0)) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)
    ones = 2**32 - 1
    assert philox((ones,) * 4, (ones, ones)) == (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)


def test_a_flat_row_of_a_large_vocabulary_does_not_overflow(backends):
    width = 262_208
    batch = batch_of([(Sampling(seed, 9, width, top_p=0.5), [1], []) for seed in range(8)], width)
    for backend in backends:
        samples = backend.sample(np.zeros((8, width), np.float32), batch)
        assert (samples.logprobs == np.float32(-np.log(width))).all()
        assert width // 4 < samples.tokens.max() < width // 2


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_logits_that_are_not_finite_fail_their_own_row(backends, value):
    logits = np.tile(np.arange(21, dtype=np.float32), (3, 1))
    logits[1, 20] = value
    batch = batch_of([(Sampling(0, 9, 21, temperature=0), [1], [])] * 3, 21)
    for backend in backends:
        assert backend.sample(logits, batch).tokens.tolist() == [20, NOT_FINITE, 20]
