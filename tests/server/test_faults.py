"""Ranks that die or freeze behind a server, and the server's own end."""

import signal
import tempfile
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest

from lockstep import SamplingParams
from tests.server.running import choices, events, eventually, offline, serve, served

pytestmark = pytest.mark.slow

ENDLESS = {"prompt": "a", "max_tokens": 30_000, "ignore_eos": True}


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def ranks(server):
    family = psutil.Process(server.process.pid).children(recursive=True)
    found = []
    for process in filter(alive, family):
        with suppress(psutil.NoSuchProcess):
            found += [process] * " ".join(process.cmdline()).startswith("ray::WorkerActor")
    return found


@pytest.fixture(scope="module")
def scratch():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # Short, since it holds sockets.
        yield Path(folder)


@pytest.fixture(scope="module")
def on_ray(agent, tmp_path_factory, scratch):
    flags = "-tp 2 --heartbeat-timeout 4 --sse-keep-alive-interval 0.2 --kv-cache-memory-bytes 32M"
    folder = tmp_path_factory.mktemp("on-ray")
    with serve(folder, agent, *flags.split(), env={"TMPDIR": str(scratch)}) as server:
        yield server


def test_a_rank_killed_mid_stream_is_a_pause_and_the_answer_is_undisturbed(on_ray, reference):
    fields = {"seed": 6, "max_tokens": 1200, "logprobs": 0, "n": 2}
    fields["structured_outputs"] = {"regex": "([a-c]{3} [0-9]é){150}"}
    restarts, victim = on_ray.metric("lockstep:restarts_total"), ranks(on_ray)[-1]
    with on_ray.stream(prompt="go", return_token_ids=True, **fields) as reply:
        lines = reply.iter_lines()
        before = [next(line for line in lines if line.startswith("data")) for _ in range(9)]
        victim.kill()
        after = list(lines)

    [result] = reference.generate("go", SamplingParams(**fields), use_tqdm=False)
    assert list(map(served, choices(events(before + after)))) == list(map(offline, result.outputs))
    assert ": waiting" in after
    assert on_ray.metric("lockstep:restarts_total") == restarts + 1


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "frozen"])
def test_a_fault_while_idle_fails_health_until_the_replica_is_back(on_ray, fault):
    expected = choices(on_ray.complete("a", seed=1, logprobs=1))
    ranks(on_ray)[0].send_signal(fault)
    eventually(lambda: on_ray.stranger.get("/health").status_code == 503)
    assert on_ray.stranger.get("/live").status_code == 200
    assert choices(on_ray.complete("a", seed=1, logprobs=1)) == expected  # It waits.
    assert on_ray.stranger.get("/health").status_code == 200


def test_a_killed_server_leaves_no_ranks_sockets_or_shared_memory(on_ray, scratch):
    on_ray.complete("a", {"guided_regex": "a"})  # so that there is a grammar helper
    family = psutil.Process(on_ray.process.pid).children(recursive=True)
    mapped = {Path(m.path) for rank in ranks(on_ray) for m in rank.memory_maps()}
    assert len(ranks(on_ray)) >= 1
    assert any(path.is_socket() for path in scratch.rglob("*"))

    with pytest.raises(httpx.TransportError), on_ray.stream(**ENDLESS) as reply:
        on_ray.process.kill()
        reply.read()
    eventually(lambda: not any(map(alive, family)))
    assert not [path for path in scratch.rglob("*") if path.is_socket()]
    assert not [path for path in mapped if path.is_relative_to("/dev/shm") and path.exists()]


def test_sigterm_lets_requests_finish_until_the_timeout(agent, tmp_path, reference):
    """It starts from a file as written for vLLM."""
    (template := tmp_path / "chat.jinja").write_text("{{ messages[0].content }}!")
    (config := tmp_path / "vllm.yaml").write_text(
        f"model: {agent}\nchat-template: {template}\napi-key: [other, sesame]\n"
        "uvicorn-log-level: warning\ntrust-remote-code: true\nenable-prompt-tokens-details: true\n"
        "kv-cache-memory-bytes: 256M\npublic-metrics: true\nshutdown-timeout: 6\n"
    )
    fields = {"seed": 1, "max_tokens": 100, "logprobs": 0, "ignore_eos": True}
    with serve(tmp_path, "--config", config, env={"LOCKSTEP_API_KEY": "unused"}) as server:
        assert server.stranger.get("/metrics").status_code == 200
        assert server.stranger.get("/version").status_code == 401
        assert server.chat("ab", max_tokens=1).usage.prompt_tokens == 3
        with (
            server.stream(**ENDLESS, n=8) as endless,
            server.stream(prompt="b", return_token_ids=True, **fields) as short,
        ):
            server.process.terminate()
            [finished], cut = choices(events(short.iter_lines())), events(endless.iter_lines())
        assert server.process.wait() == 0

    [result] = reference.generate("b", SamplingParams(**fields), use_tqdm=False)
    assert served(finished) == offline(result.outputs[0])
    assert cut[-1]["error"]["code"] == "shutdown"
    assert "Traceback" not in server.log


def test_when_the_engine_gives_up_streams_get_an_error_and_the_server_exits(agent, tmp_path):
    flags = "--distributed-executor-backend ray --max-restarts 0 --kv-cache-memory-bytes 32M"
    with serve(tmp_path, agent, *flags.split()) as server:
        with server.stream(**ENDLESS) as reply:
            ranks(server)[0].kill()
            error = events(reply.iter_lines())[-1]["error"]
        assert server.process.wait() == 1
    assert (error["type"], error["message"][:22]) == ("server_error", "the engine has stopped")
    assert "lockstep: the engine has stopped: " in server.log
    assert "Traceback" not in server.log
