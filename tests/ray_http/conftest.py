"""A stand-in for the dashboard, for the faults and old replies that a real one gives rarely."""

import inspect
import types

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from raycluster_sdk.ray_http import http
from raycluster_sdk.ray_http.client import Dashboard


@pytest.fixture
async def server(monkeypatch):
    """`routes` maps a path to JSON or to a handler. `tables` holds the state API's rows."""
    monkeypatch.setattr(http, "_RETRY_PAUSES_S", (0.001,) * 6)
    state = types.SimpleNamespace(routes={"/api/jobs/": []}, tables={}, remarks={}, asked=[])

    async def handle(request):
        state.asked.append(request.path)
        if request.path in state.routes:
            reply = state.routes[request.path]
            reply = reply(request) if callable(reply) else reply
            reply = await reply if inspect.isawaitable(reply) else reply
            return reply if isinstance(reply, web.StreamResponse) else web.json_response(reply)
        kind = request.path.removeprefix("/api/v0/")
        keys, values = (request.query.getall(f"filter_{part}", []) for part in ("keys", "values"))
        wanted = list(zip(keys, request.query.getall("filter_predicates", []), values, strict=True))
        rows = [
            row
            for row in state.tables.get(kind, [])
            if all(key not in row or (row[key] == x) == (how == "=") for key, how, x in wanted)
        ]
        table = {"result": rows, "total": len(rows), **state.remarks.get(kind, {})}
        return web.json_response({"data": {"result": table}})

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", handle)
    async with TestServer(app) as running, http.new_session() as session:
        state.http = http.Http(
            session, "head", f"http://127.0.0.1:{running.port}", "t", lambda: None
        )
        state.api = Dashboard(state.http)
        yield state
