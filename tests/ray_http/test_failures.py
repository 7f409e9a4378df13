"""A dashboard that hangs, refuses or fails."""

import asyncio
import pickle

import pytest
from aiohttp import web

from raycluster_sdk import JobError, RayApiError, UnreachableError
from raycluster_sdk.model.ray_api import JobRequest


def answer(status, text=""):
    return lambda _: web.Response(status=status, text=text)


async def test_a_request_that_hangs_is_not_tried_again(server, virtual_time):
    server.routes["/frozen"] = lambda _: asyncio.sleep(60)
    with pytest.raises(UnreachableError, match="timed out"):
        await server.http.request("GET", "frozen", seconds=0.5)
    assert len(server.asked) <= 1


async def test_a_body_may_take_longer_than_the_deadline_but_may_not_stall(server, virtual_time):
    pauses = [20, 10]

    async def slow(request):
        response = web.StreamResponse()
        await response.prepare(request)
        await asyncio.sleep(pauses.pop())
        await response.write(b"late")
        return response

    server.routes["/slow"] = slow
    assert await server.http.request("GET", "slow", seconds=1) == (200, b"late")
    with pytest.raises(UnreachableError, match="timed out"):
        await server.http.request("GET", "slow", seconds=1)


@pytest.mark.parametrize("status", [401, 403])
async def test_a_refused_token_is_its_own_error_at_once(server, status):
    server.routes["/api/jobs/"] = answer(status)
    with pytest.raises(RayApiError, match=r"^head: .* refused the cluster's token") as caught:
        await server.api.jobs()
    assert len(server.asked) == 1
    assert pickle.loads(pickle.dumps(caught.value)).status == status


@pytest.mark.parametrize(
    ("status", "text", "error"),
    [
        (500, "Traceback:\nKeyError: 'x'", RayApiError),
        (500, '{"msg": "Traceback:\\nKeyError: \'x\'"}', RayApiError),
        (500, "StatusCode.UNAVAILABLE\nKeyError: 'x'", UnreachableError),
        (503, "KeyError: 'x'", UnreachableError),
    ],
)
async def test_only_a_lasting_500_of_the_dashboard_itself_is_its_own_error(
    server, status, text, error
):
    server.routes["/api/jobs/"] = answer(status, text)
    with pytest.raises(UnreachableError, match="api/jobs/: KeyError: 'x'") as caught:
        await server.api.jobs()
    assert type(caught.value) is error


async def test_a_passing_500_is_ridden_out(server):
    replies = iter([web.Response(status=500), web.Response(status=500), []])
    server.routes["/api/jobs/"] = lambda _: next(replies)
    assert await server.api.jobs() == []


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("RuntimeError: Request failed with status code 400: ValueError: no", JobError),
        ("No available agent to submit job, please try again later.", UnreachableError),
    ],
)
async def test_a_refused_job_is_told_from_an_agent_that_is_not_ready(server, text, error):
    server.routes["/api/jobs/"] = answer(500, text)
    with pytest.raises((JobError, UnreachableError)) as caught:
        await server.api.submit(JobRequest(id="a", entrypoint="true"))
    assert type(caught.value) is error


async def test_a_page_in_the_place_of_rays_demand_is_not_ray(server):
    server.routes["/api/cluster_status"] = answer(200, "<html>")
    with pytest.raises(UnreachableError, match="is not Ray"):
        await server.api.load()


@pytest.mark.parametrize("job_id", ["", ".", 3, None])
async def test_an_id_that_no_job_can_have_finds_none(server, job_id):
    server.routes["/api/jobs/"] = [{"submission_id": "other"}]
    assert await server.api.job(job_id) is None
