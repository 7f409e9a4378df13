"""A stand-in for the dashboard, for the faults and old replies that a real one gives rarely."""

import inspect
import types

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from raycluster_sdk.ray_http import http
from raycluster_sdk.ray_http.client import Dashboard


def matching(rows, wanted):
    return [row for row in rows if all(row.get(key, x) == x for key, x in wanted.items())]


@pytest.fixture
async def server(monkeypatch):
    """`routes` maps a path to JSON or to a handler. `tables` holds the state API's rows."""
    monkeypatch.setattr(http, "_RETRY_PAUSES_S", (0.001,) * 6)
    state = types.SimpleNamespace(routes={"/api/jobs/": []}, tables={}, remarks={}, asked=[])
    state.rows_sent = 0

    async def handle(request):
        state.asked.append(request.path)
        if request.path in state.routes:
            reply = state.routes[request.path]
            reply = reply(request) if callable(reply) else reply
            reply = await reply if inspect.isawaitable(reply) else reply
            return reply if isinstance(reply, web.StreamResponse) else web.json_response(reply)
        kind = request.path.removeprefix("/api/v0/")
        keys, values = (request.query.getall(f"filter_{part}", []) for part in ("keys", "values"))
        wanted = dict(zip(keys, values, strict=True))
        # As in Ray, only some filters come before the table is cut short.
        early = {key: wanted[key] for key in ("state", "task_id", "job_id") if key in wanted}
        if wanted.pop("is_alive", "") == "True":
            early["is_alive"] = True
        whole = state.tables.get(kind, [])
        cut = matching(whole, early)[: http.MOST_ROWS]
        rows = matching(cut, wanted)
        state.rows_sent += len(rows)
        table = {"result": rows, "total": len(whole), "num_after_truncation": len(cut)}
        table |= state.remarks.get(kind, {})
        return web.json_response({"data": {"result": table}})

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", handle)
    async with TestServer(app) as running, http.new_session() as session:
        state.http = http.Http(
            session, "head", f"http://127.0.0.1:{running.port}", "t", lambda: None
        )
        state.api = Dashboard(state.http)
        yield state
