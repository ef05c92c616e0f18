from lockstep.cluster.fleet.router import Router
from lockstep.scheduler.messages import Request, Sampling, Score, Update
from lockstep.scheduler.scheduler import Limits


def router_with(replicas, prompts, max_requests=8):
    router = Router(replicas, Limits(99, 64, max_requests, 99))
    for replica in range(replicas):
        router.open(replica)
    for number, prompt in enumerate(prompts):
        router.submit(Request(number, prompt, Sampling(0, 9, 9)), f"r{number}")
    return router


def routed(router):
    return {replica: [r.id for r in command.add] for replica, command in router.commands()}


def crash(router, cause="it died"):
    failures = router.reclaim(0, cause)
    router.open(0)
    return [update.request for update in failures]


def test_load_is_shared_and_a_long_prefix_draws_requests_until_load_outweighs_it():
    assert routed(router_with(2, [[1]] * 4)) == {0: [0, 2], 1: [1, 3]}
    assert routed(router_with(2, [[1] * 200, [2] * 200, [2] * 200, [1] * 200])) == {
        0: [0, 3],
        1: [1, 2],
    }
    assert routed(router_with(2, [[1] * 200] * 5)) == {0: [0, 1, 2, 3], 1: [4]}


def test_the_rest_wait_where_any_replica_can_get_them():
    router = router_with(2, [[1]] * 9, max_requests=1)
    assert routed(router) == {0: [0, 2], 1: [1, 3]}
    router.deliver([Update(3, finish_reason="stop")])
    assert (routed(router), router.queued) == ({1: [4]}, 4)


def test_a_request_goes_on_from_its_last_delivered_token():
    router = router_with(1, [[1], [2]])
    routed(router)
    router.abort(1)
    delivered = router.deliver(
        [Update(r, [Score(4, 0)], [Score(5, 0), Score(6, 0)]) for r in (0, 1)]
    )
    assert [update.request for update in delivered] == [0]
    crash(router)
    [(_, command)] = router.commands()
    assert [(r.id, r.output, r.prompt_scored) for r in command.add] == [(0, [5, 6], 1)]


def test_only_a_request_that_kills_a_group_alone_is_blamed():
    router = router_with(1, [[1], [2], [3]])
    for _ in range(2):
        assert routed(router) == {0: [0, 1, 2]}
        assert crash(router) == []
    assert routed(router) == {0: [0]}
    router.deliver([Update(0, scores=[Score(1, 0)], finish_reason="stop")])
    assert routed(router) == {0: [1]}
    assert crash(router) == [1]
    assert routed(router) == {0: [2]}


def test_lost_hosts_never_count_and_progress_clears_suspicion():
    router = router_with(1, [[1]])
    for _ in range(9):
        assert routed(router) == {0: [0]}
        assert crash(router, cause=None) == []
    for _ in range(9):
        routed(router)
        router.deliver([Update(0, scores=[Score(1, 0)])])
        assert crash(router) == []
