"""The blocking API is written by hand. These keep it in step with the async one."""

import inspect
from unittest import mock

import pytest

import raycluster_sdk
from raycluster_sdk import blocking, events

CLASSES = [
    (raycluster_sdk.Cluster, blocking.Cluster),
    (raycluster_sdk.Job, blocking.Job),
    (events.EventStream, blocking.EventStream),
]
PLAIN_NAMES = {
    "__aenter__": "__enter__",
    "__aexit__": "__exit__",
    "__aiter__": "__iter__",
    "__anext__": "__next__",
}
OTHER_RESULTS = {"autoscale", "watch", "follow", "__anext__"}


def members(kind):
    """What a user, Python or a notebook calls."""
    return {
        name: member.fget if isinstance(member, property) else member
        for name, member in vars(kind).items()
        if (inspect.isfunction(member) or isinstance(member, property))
        and (not name.startswith("_") or name.endswith("_"))
        and (name != "__init__" or kind.__name__ == "Cluster")
    }


@pytest.mark.parametrize(("original", "wrapper"), CLASSES)
def test_members_and_signatures_match(original, wrapper):
    wanted, found = members(original), members(wrapper)
    assert set(found) == {PLAIN_NAMES.get(name, name) for name in wanted}
    for name, member in wanted.items():
        twin = found[PLAIN_NAMES.get(name, name)]
        theirs, ours = inspect.signature(member), inspect.signature(twin)
        assert list(ours.parameters.values()) == list(theirs.parameters.values()), name
        assert name in OTHER_RESULTS or ours.return_annotation == theirs.return_annotation, name
        assert not inspect.iscoroutinefunction(twin)


def test_run_job_matches_and_passes_everything_on():
    assert inspect.signature(blocking.run_job) == inspect.signature(raycluster_sdk.run_job)
    with mock.patch("raycluster_sdk.cluster.run_job.run_job", autospec=True) as inner:
        assert_passed_on(blocking.run_job, inner)


@pytest.mark.parametrize(
    "name",
    [
        name
        for name, member in members(raycluster_sdk.Cluster).items()
        if len(inspect.signature(member).parameters) > 1 and not name.startswith("_")
    ],
)
def test_every_argument_is_passed_on(name, config):
    with blocking.Cluster(config) as cluster:
        inner = mock.create_autospec(getattr(cluster._cluster, name))
        setattr(cluster._cluster, name, inner)
        assert_passed_on(getattr(cluster, name), inner)


def assert_passed_on(outer, inner):
    signature = inspect.signature(outer)
    # Callbacks are wrapped on the way, and have tests of their own.
    given = {name: None if name.startswith("on_") else object() for name in signature.parameters}
    outcome = outer(**given)
    if outer.__name__ == "init_ray":
        given = {"options": given}
    if outer.__name__ in ("autoscale", "watch"):
        with outcome:
            pass
    assert signature.bind(*inner.call_args.args, **inner.call_args.kwargs).arguments == given
