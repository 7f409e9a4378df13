import asyncio

import pytest
from aiohttp import web

from raycluster_sdk import JobError, UnreachableError

OLDER_ERROR = b"[get_logs] Fetch log error: "


@pytest.fixture
def job(server):
    row = {"submission_id": "a", "entrypoint": "x", "status": "RUNNING", "driver_node_id": "n"}
    server.routes["/api/jobs/a"] = row
    server.tables["nodes"] = [{"node_id": "n", "node_ip": "10.0.0.2", "is_head_node": False}]
    return row


def file_of(server, *blocks):
    async def send(request):
        response = web.StreamResponse()
        await response.prepare(request)
        for block in blocks:
            await response.write(block)
            await asyncio.sleep(0.02)
        return response

    server.routes["/api/v0/logs/file"] = send


async def test_characters_and_line_ends_may_be_split_between_blocks(server, job):
    file_of(server, b"\xc3", b"\xa9\r", b"\n\xe9\r", b"x\xc3")
    assert await server.api.logs("a") == "é\n\ufffd\nx\ufffd"


async def test_an_older_rays_error_in_the_body_is_not_taken_for_the_log(server, job):
    file_of(server, b"one\n", OLDER_ERROR + b"StatusCode.UNAVAILABLE")
    with pytest.raises(UnreachableError, match="UNAVAILABLE"):
        await server.api.logs("a")
    file_of(server, OLDER_ERROR + b"A file is not found at: x")
    assert await server.api.logs("a") == ""


async def test_a_log_may_itself_quote_that_error(server, job):
    log = b"it said " + OLDER_ERROR + b"x\nand went on\n"
    file_of(server, log)
    assert await server.api.logs("a") == log.decode()


async def test_a_restarted_node_may_still_have_the_log(server, job):
    job |= {"driver_node_id": "gone", "driver_agent_http_address": "http://10.0.0.2:52365"}
    file_of(server, b"kept\n")
    assert await server.api.logs("a") == "kept\n"
    server.routes["/api/v0/logs/file"] = lambda _: web.Response(
        status=500, text="file is not found"
    )
    with pytest.raises(JobError, match="went with the node"):
        await server.api.logs("a")


async def test_another_nodes_file_is_not_followed(server, job):
    async def wrong_agent(request):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        await socket.send_str("the head's file\n")
        await socket.receive()
        return socket

    server.routes["/api/jobs/a/logs/tail"] = wrong_agent
    file_of(server, b"mine\n")
    pieces = server.api.tail("a")
    assert await anext(pieces) == "mine\n"
    job["status"] = "SUCCEEDED"
    assert [piece async for piece in pieces if piece] == []
