"""The chart's vllm-router follows pods on a real API server."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from deploy.front_door import FrontDoor
from deploy.programs import patiently


@pytest.fixture
def door(api, tmp_path):
    with contextlib.ExitStack() as stack:
        yield FrontDoor(api, tmp_path, stack)


def serving(door, *engines):
    """Requests reach all of these engines and no other, and none fails."""
    door.await_engines(*engines)
    names, seen = {engine.name for engine in engines}, set()
    for _ in range(40):
        answer = door.ask()
        assert isinstance(answer, tuple), answer
        assert [name[0] for name in answer] == ["p", "d"]
        seen.update(answer)
    assert seen == names


def test_requests_follow_pods_as_they_come_and_go(door):
    assert (door.probe("readinessProbe"), door.ask()) == (False, 503)
    door.add("decode", "foreign", labels={"app.kubernetes.io/instance": "other"})
    d1, p1 = door.add("decode", "d1", ready=False), door.add("prefill", "p1")
    door.await_engines(p1)
    assert (door.probe("readinessProbe"), door.ask()) == (False, 503)
    door.mark(d1, ready=True)
    serving(door, p1, d1)
    assert door.probe("readinessProbe")

    p2, d2 = door.add("prefill", "p2"), door.add("decode", "d2")
    serving(door, p1, p2, d1, d2)
    door.mark(p1, ready=False)
    serving(door, p2, d1, d2)
    door.mark(p1, ready=True)
    serving(door, p1, p2, d1, d2)

    assert door.delete(d1)["metadata"]["deletionGracePeriodSeconds"] == 75
    serving(door, p1, p2, d2)
    door.delete(p1, gracePeriodSeconds=0)
    serving(door, p2, d2)
    assert "vllm_router_pd_requests_total" in door.call("/metrics", port="router-metrics")[1]


def test_a_request_outlives_the_notice_to_its_pods_and_to_the_router(door):
    prefill, decode = door.add("prefill", "p"), door.add("decode", "d")
    door.await_engines(prefill, decode)
    prefill.may_answer.clear()
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(door.ask)
        patiently(prefill.asked.is_set, "the request")
        door.delete(prefill)
        door.delete(decode)
        door.await_engines()
        door.process.terminate()
        patiently(lambda: refuses(door), "the router to stop listening")
        prefill.may_answer.set()
        assert answer.result() == ("p", "d")
    assert door.process.wait(60) == 0


def refuses(door):
    try:
        door.probe("livenessProbe")
    except ConnectionRefusedError:
        return True
    return False


def test_a_dead_engine_is_left_out_while_its_pod_still_counts_as_ready(door):
    p1, p2, d1 = door.add("prefill", "p1"), door.add("prefill", "p2"), door.add("decode", "d1")
    door.await_engines(p1, p2, d1)
    p1.close()
    patiently(lambda: {door.ask() for _ in range(30)} == {("p2", "d1")}, "the health check")
    door.await_engines(p1, p2, d1)


def test_the_routers_account_only_lists_the_pods_of_its_namespace(api, door):
    secrets = f"/api/v1/namespaces/{door.namespace}/secrets"
    calls = ("GET", door.pods), ("GET", "/api/v1/pods"), ("GET", secrets), ("DELETE", door.pods)
    assert [api.call(*call, token=door.token)[0] for call in calls] == [200, 403, 403, 403]
