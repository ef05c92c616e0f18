from lockstep.cluster.fleet.router import Router
from lockstep.scheduler.limits import Limits
from lockstep.scheduler.messages import Request, Sampling, Score, Update


def limits(max_requests=8):
    return Limits(99, 64, max_requests, 99)


def router_with(replicas, prompts, max_requests=8):
    router = Router(replicas)
    for replica in range(replicas):
        router.open(replica, limits(max_requests))
    for number, prompt in enumerate(prompts):
        router.submit(Request(number, prompt, Sampling(0, 9, 9)), f"r{number}")
    return router


def routed(router):
    return {replica: [r.id for r in command.add] for replica, command in router.commands()}


def crash(router, step=None):
    """By default, any request there may have caused it."""
    verdict = router.reclaim(0, step)
    router.open(0, limits())
    return [update.request for update in verdict.failures]


def token(request, offset=0, **fields):
    return Update(request, scores=[Score(1, 0)], offset=offset, **fields)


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
    delivered, _ = router.deliver(
        [Update(r, [Score(4, 0)], [Score(5, 0), Score(6, 0)]) for r in (0, 1)]
    )
    assert [update.request for update in delivered] == [0]
    crash(router)
    [(_, command)] = router.commands()
    assert [(r.id, r.output, r.prompt_scored) for r in command.add] == [(0, [5, 6], 1)]


def test_a_repeated_update_is_dropped_and_a_lost_one_is_noticed():
    router = router_with(1, [[1]])
    routed(router)
    assert router.deliver([token(0), token(0), token(0, 1)]) == ([token(0), token(0, 1)], True)
    assert router.deliver([token(0, 3)]) == ([], False)
    crash(router, step=[])
    [(_, command)] = router.commands()
    assert command.add[0].output == [1, 1]


def test_only_the_failing_steps_requests_are_suspects_and_they_are_bisected():
    router = router_with(1, [[1]] * 6)
    for _ in range(2):
        assert routed(router) == {0: [0, 1, 2, 3, 4, 5]}
        assert crash(router, step=[0, 1, 2, 3]) == []
    assert routed(router) == {0: [0, 1]}
    assert crash(router) == []
    assert routed(router) == {0: [0]}
    router.deliver([token(0, finish_reason="stop")])
    for blamed in ([], [1]):
        assert routed(router) == {0: [1]}
        assert crash(router) == blamed
    assert routed(router) == {0: [2, 3]}
    router.deliver([token(2), token(3)])
    assert routed(router) == {0: [4, 5]}


def test_a_request_was_not_alone_in_a_step_because_the_others_have_left_since():
    router = router_with(1, [[1]] * 3)
    for other in (1, 2):
        routed(router)
        router.abort(other)
        assert crash(router, step=[0, other]) == []
    for blamed in ([], [0]):
        assert routed(router) == {0: [0]}
        assert crash(router, step=[0]) == blamed


def test_suspects_wait_for_their_own_replica_unless_it_cannot_come_back():
    router = router_with(2, [[1]])
    router.close(1)
    for _ in range(2):
        routed(router)
        crash(router)
    router.close(0)
    router.open(1, limits())
    assert routed(router) == {}
    router.stop_waiting_for(0)
    assert routed(router) == {1: [0]}


def test_lost_hosts_never_count_and_progress_clears_suspicion():
    router = router_with(1, [[1]])
    for _ in range(9):
        assert routed(router) == {0: [0]}
        assert crash(router, step=[]) == []
    for offset in range(9):
        routed(router)
        router.deliver([token(0, offset)])
        assert crash(router) == []


def quick_and_slow(requests):
    """Replica 0 runs two requests at a time, and is ten times as quick as replica 1."""
    router = router_with(2, [[1]] * requests)
    router.open(0, limits(2), pace=1)
    router.open(1, limits(8), pace=10)
    return router


def test_replicas_of_like_speeds_share_by_speed_up_to_their_own_limits():
    router = router_with(2, [[1]] * 6)
    router.open(1, limits(), pace=2)
    assert routed(router) == {0: [0, 1, 3, 4], 1: [2, 5]}
    router = router_with(2, [[1]] * 9)
    router.open(0, limits(1))
    assert [len(requests) for requests in routed(router).values()] == [2, 7]


def test_a_slow_replica_gets_only_a_little_of_what_the_quick_cannot_take():
    assert routed(quick_and_slow(4)) == {0: [0, 1, 2, 3]}
    assert routed(router := quick_and_slow(9)) == {0: [0, 1, 2, 3], 1: [4]}
    assert router.queued == 4


def test_a_request_that_has_moved_takes_each_token_from_whichever_replica_is_first():
    router = quick_and_slow(1)
    router.close(0)
    assert routed(router) == {1: [0]}
    router.open(0, limits(), pace=1)
    assert [(len(c.add), c.abort) for _, c in router.commands()] == [(1, []), (0, [0])]
    scores = [Score(token, 0) for token in range(4)]
    early = Update(0, scores[:1], scores[1:2], complete=[b"1"])
    assert router.deliver([early]) == ([early], True)
    overlapping = Update(0, scores[:1], scores[1:3], complete=[b"1", b"2"])
    rest = Update(0, [], scores[2:3], offset=2, complete=[b"2"])
    assert router.deliver([overlapping, early]) == ([rest], True)
    last = Update(0, [], scores[3:], offset=3, finish_reason="length")
    assert router.deliver([last, last]) == ([last], True)
    assert [(replica, c.abort) for replica, c in router.commands()] == [(0, [0])]


def test_a_request_stops_going_back_to_a_replica_that_it_keeps_crashing():
    router, visits = quick_and_slow(1), 0
    for offset in range(9):
        if routed(router).get(0):
            visits += 1
            router.reclaim(0, None)
            assert routed(router) == {1: [0]}
            router.open(0, limits(), pace=1)
        router.deliver([token(0, offset)])
    assert visits == 3
