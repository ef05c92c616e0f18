"""A load that is long enough to be interrupted, run step by step.

As a program, it does what each line of its input says, so a test can drive it on another host.
"""

import json
import logging
import sys

import msgspec

from lockstep import EngineArgs, LLMEngine, SamplingParams
from lockstep.sampling_params import RequestOutputKind
from tests.bits import digest


class Workload:
    def open(self, **settings):
        self.engine = LLMEngine(EngineArgs(**{"device": "cpu", "max_num_seqs": 2} | settings))

    def close(self):
        self.engine.shutdown()

    def update(self, path):
        return self.engine.update_weights(path)

    def begin(self, tokens=600):
        """Returns the status once answers are under way."""
        self.streams = {str(seed): ([], []) for seed in range(5)}
        for name in self.streams:
            params = SamplingParams(seed=int(name), max_tokens=tokens, ignore_eos=True, top_p=0.9)
            params.frequency_penalty, params.output_kind = 0.1, RequestOutputKind.DELTA
            self.engine.add_request(name, f"request {name} " * 9, params)
        while not self.streams["0"][0]:
            self.step()
        return self.status()

    def step(self):
        for result in self.engine.poll(0.1):
            assert result.error is None, result.error
            tokens, logprobs = self.streams[result.request_id]
            tokens += result.outputs[0].token_ids
            logprobs += result.outputs[0].token_logprobs

    def finish(self):
        """The hash of each stream, which a token that was repeated or lost would change."""
        while self.engine.has_unfinished_requests():
            self.step()
        return [digest(*stream) for stream in self.streams.values()]

    def until(self, state, ranks=None, replica=0, restarts=0):
        while True:
            now = self.status()["replicas"][replica]
            sized = ranks in (None, len(now["ranks"]))
            if now["state"] == state and sized and now["restarts"] >= restarts:
                return now
            self.step()

    def status(self):
        return msgspec.to_builtins(self.engine.status())


def undisturbed(model, **options):
    workload = Workload()
    workload.open(model=model)
    workload.begin(**options)
    return workload.finish()


def varied(engine, midway=lambda: None):
    """Grammars, texts that drafts can guess, and aborts. Returns the hash of each answer."""
    for seed in range(12):
        kind = [
            {"structured_outputs": {"regex": "[a-c]{30}-[0-9]{30}"}},
            {"allowed_token_ids": [5, 6], "temperature": 0},
            {"ignore_eos": True, "top_p": 0.9, "repetition_penalty": 1.2},
        ][seed % 3]
        params = SamplingParams(seed=seed, max_tokens=70, **kind)
        engine.add_request(str(seed), [5 + seed, 6] * 20, params)
    answers, interrupted = {}, False
    while engine.has_unfinished_requests():
        for result in engine.step():
            assert result.error is None, result.error
            [answer] = result.outputs
            if result.request_id == "2" and not result.finished and len(answer.token_ids) > 9:
                engine.abort_request(["2", "11"])
                if not interrupted:
                    midway()
                interrupted = True
            elif result.finished and result.request_id not in ("2", "11"):
                answers[result.request_id] = digest(answer.token_ids, answer.token_logprobs)
    assert len(answers) == 10 and interrupted
    return answers


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(message)s")
    workload = Workload()
    for line in sys.stdin:
        method, arguments = json.loads(line)
        try:
            answer = {"value": getattr(workload, method)(**arguments)}
        except Exception as error:
            answer = {"error": f"{type(error).__name__}: {error}"}
        print("ANSWER", json.dumps(answer), flush=True)
