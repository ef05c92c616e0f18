"""Sends the same probes alone, again and under load, and compares the answers exactly."""

import asyncio
import itertools
import logging
import os
import random
import time
from dataclasses import dataclass, field
from typing import Any

from lockstep.api.client.remote import Remote, RemoteError, expecting

logger = logging.getLogger("lockstep")

_SUBJECTS = str.split(
    "tides glaciers bees lighthouses bread chess volcanoes maps clocks bridges comets rivers"
)
_TASKS = ("Tell me about {}.", "Write a story about {}.", "List ten facts about {}.")
_TRIES_WHEN_BUSY = 20


@dataclass(frozen=True)
class Answer:
    text: str
    tokens: list[Any]  # empty if the server gives no logprobs
    logprobs: list[Any]  # each token's, with its alternatives
    fingerprint: str | None
    seconds: float


@dataclass(frozen=True, order=True)
class Difference:
    position: int
    probe: int
    unit: str
    before: str
    after: str


@dataclass
class Phase:
    name: str
    answers: int = 0
    texts_changed: int = 0
    logprobs_changed: int = 0
    first_token: Difference | None = None
    first_logprob: Difference | None = None

    def compare(self, probe: int, before: Answer, after: Answer) -> None:
        self.answers += 1
        token = _difference(probe, "token", before.tokens, after.tokens)
        if token := token or _difference(probe, "character", before.text, after.text):
            self.texts_changed += 1
            self.first_token = min(token, self.first_token or token)
        if logprob := _difference(probe, "token", before.logprobs, after.logprobs):
            self.logprobs_changed += 1
            self.first_logprob = min(logprob, self.first_logprob or logprob)


def _difference(probe: int, unit: str, before: Any, after: Any) -> Difference | None:
    for position, (old, new) in enumerate(itertools.zip_longest(before, after)):
        if old != new:
            if isinstance(old, tuple) and isinstance(new, tuple):  # a logprob, and alternatives
                old, new = (old[0], new[0]) if old[0] != new[0] else (old[1], new[1])
            return Difference(position, probe, unit, f"{old!r:.200}", f"{new!r:.200}")
    return None


@dataclass
class Report:
    model: str
    has_logprobs: bool
    fingerprints: list[str]
    phases: list[Phase] = field(default_factory=list)

    @property
    def drifts(self) -> bool:
        return any(phase.texts_changed or phase.logprobs_changed for phase in self.phases)


def _prompt(generator: random.Random, most_words: int) -> str:
    words = generator.choices(_SUBJECTS, k=generator.randrange(most_words))
    notes = f"Some topics: {', '.join(words)}. " if words else ""
    return notes + generator.choice(_TASKS).format(generator.choice(_SUBJECTS))


class _Prober:
    def __init__(self, remote: Remote, model: str, chat: bool) -> None:
        self._remote, self._model, self._chat = remote, model, chat
        self.with_logprobs = True

    async def ask(self, prompt: str, fields: dict[str, Any]) -> Answer:
        body: dict[str, Any] = {"model": self._model, **fields}
        if self._chat:
            body["messages"] = [{"role": "user", "content": prompt}]
            body |= {"logprobs": True, "top_logprobs": 2} if self.with_logprobs else {}
        else:
            body |= {"prompt": prompt} | ({"logprobs": 2} if self.with_logprobs else {})
        path, start = "/chat/completions" if self._chat else "/completions", time.monotonic()
        for tries in itertools.count(1):
            try:
                reply = await self._remote.call(path, body)
                break
            except RemoteError as error:
                if error.status != 429 or tries == _TRIES_WHEN_BUSY:
                    raise
                await asyncio.sleep(random.uniform(0.1, 0.3) * tries)
        with expecting("a completion"):
            return self._read(reply, time.monotonic() - start)

    def _read(self, reply: Any, seconds: float) -> Answer:
        choice = reply["choices"][0]
        scores = choice.get("logprobs") or {}
        if self._chat:
            parts = ("reasoning", "reasoning_content", "content")
            text = "".join(choice["message"].get(part) or "" for part in parts)
        else:
            text = "" + choice["text"]
        if entries := scores.get("content"):
            tokens, own = ([entry[key] for entry in entries] for key in ("token", "logprob"))
            others = [[top["logprob"] for top in e.get("top_logprobs") or ()] for e in entries]
        else:
            tokens, own = scores.get("tokens") or [], scores.get("token_logprobs") or []
            others = [list((top or {}).values()) for top in scores.get("top_logprobs") or ()]
        logprobs = [(a, sorted(b or ())) for a, b in itertools.zip_longest(own, others)]
        return Answer(text, tokens, logprobs, reply.get("system_fingerprint"), seconds)


async def _under_load(
    prober: _Prober, probes: list[tuple[str, dict[str, Any]]], concurrency: int, spread: float
) -> list[Answer]:
    """Probes arrive at random moments, among other requests of all lengths that keep coming."""
    generator = random.Random(os.urandom(8))

    async def crowd() -> None:
        while True:
            most = generator.randint(1, probes[0][1]["max_tokens"])
            await prober.ask(_prompt(generator, 60), {"max_tokens": most, "temperature": 1})

    async def probe(prompt: str, fields: dict[str, Any]) -> Answer:
        await asyncio.sleep(generator.uniform(0.1, 1) * spread)
        return await prober.ask(prompt, fields)

    try:
        async with asyncio.TaskGroup() as group:
            others = [group.create_task(crowd()) for _ in range(concurrency)]
            answers = await asyncio.gather(*(group.create_task(probe(*each)) for each in probes))
            for other in others:
                other.cancel()
    except* RemoteError as failures:
        raise failures.exceptions[0] from None
    return answers


async def check(
    remote: Remote,
    model: str,
    *,
    chat: bool,
    count: int,
    max_tokens: int,
    concurrency: int,
    rounds: int,
) -> Report:
    """Even probes are greedy, and odd ones are sampled with a seed."""
    generator, prober = random.Random(0), _Prober(remote, model, chat)
    probes: list[tuple[str, dict[str, Any]]] = [
        (_prompt(generator, 40), {"max_tokens": max_tokens, "temperature": i % 2, "seed": i + 1})
        for i in range(count)
    ]
    logger.info("sending %d probes: alone", count)
    try:
        first = await prober.ask(*probes[0])
    except RemoteError as error:
        if error.status not in (400, 422):
            raise
        prober.with_logprobs = False
        first = await prober.ask(*probes[0])
    alone = [first, *[await prober.ask(*probe) for probe in probes[1:]]]
    if not any(answer.text or answer.tokens for answer in alone):
        raise RemoteError("every answer is empty, so there is nothing to compare")

    repeated, loaded, seen = Phase("repeated"), Phase("under load"), list(alone)
    for phase in (repeated, *[loaded] * rounds):
        logger.info("sending %d probes: %s", count, phase.name)
        if phase is repeated:
            answers = [await prober.ask(*probe) for probe in probes]
        else:
            answers = await _under_load(prober, probes, concurrency, alone[-1].seconds * 2)
        for index, pair in enumerate(zip(alone, answers, strict=True)):
            phase.compare(index, *pair)
        seen += answers
    fingerprints = sorted({str(answer.fingerprint) for answer in seen if answer.fingerprint})
    return Report(model, any(a.logprobs for a in alone), fingerprints, [repeated, loaded])
