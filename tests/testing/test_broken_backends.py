"""Each of these breaks one promise, and the kit must name it."""

import asyncio
import contextlib
import shlex
import sys

import attrs
import pytest

from raycluster_sdk import (
    Cluster,
    ClusterConfig,
    CommandError,
    ConfigError,
    ConflictError,
    FakeProvider,
    UnreachableError,
)
from raycluster_sdk.extending import ProcessRunner, Step
from raycluster_sdk.testing import check_provider, check_runner, runner_suite, script_fake
from tests.support.drivers import intercept, model_of

CONFIG = ClusterConfig.from_dict({"provider": {"type": "fake"}, "min_workers": 1})


class MergesOutputs(ProcessRunner):
    async def execute(self, argv, stdin, stdout, stderr):
        return await super().execute(argv, stdin, stdout, stdout)


class QuotesBadly(ProcessRunner):
    async def execute(self, argv, stdin, stdout, stderr):
        line = shlex.join(word for word in argv if word)
        return await super().execute(["sh", "-c", line], stdin, stdout, stderr)


class NegativeSignals(ProcessRunner):
    async def execute(self, *arguments):
        status = await super().execute(*arguments)
        return 128 - status if 128 < status < 160 else status


class DecodesOutput(ProcessRunner):
    async def execute(self, argv, stdin, stdout, stderr):
        def as_text(chunk):
            return stdout(chunk.decode(errors="replace").encode())

        return await super().execute(argv, stdin, as_text, stderr)


class OneAtATime(ProcessRunner):
    def __init__(self):
        super().__init__()
        self.turn = asyncio.Lock()

    async def execute(self, *arguments):
        async with self.turn:
            return await super().execute(*arguments)


class HidesRefusals(ProcessRunner):
    async def relay(self, *arguments):
        with contextlib.suppress(UnreachableError):
            await super().relay(*arguments)


@pytest.mark.parametrize(
    ("runner", "check", "complaint"),
    [
        (MergesOutputs, "streams", "expected"),
        (QuotesBadly, "arguments", "the arguments: expected"),
        (NegativeSignals, "statuses", "expected 137, got -9"),
        (DecodesOutput, "bulk", "size from cat"),
        (OneAtATime, "concurrency", "did not end in 0.5 s"),
        (HidesRefusals, "relay_refusal", "expected UnreachableError"),
    ],
)
async def test_runners(runner, check, complaint, monkeypatch):
    # The other checks take seconds, and sound runners go through them elsewhere.
    (only,) = (each for each in runner_suite._CHECKS if each.__name__ == check)
    monkeypatch.setattr(runner_suite, "_CHECKS", [only])
    timeout = 0.5 if runner is OneAtATime else 60
    report = await check_runner(runner(), python=sys.executable, timeout=timeout)
    assert report.failed == (check,)
    with pytest.raises(AssertionError, match=f"(?s)FAILED  {check}: .*{complaint}"):
        report.raise_for_failures()


class LocksNothing(FakeProvider):
    async def hold(self, spec, holder, acquired):
        acquired()
        await asyncio.Event().wait()


def breaking(**wrappers):
    return lambda: intercept(FakeProvider(), **wrappers)


def skipping(skipped):
    async def perform(method, node, step, *rest, after=None, **records):
        if step.name is not skipped:
            return await method(step, *rest, after=after, **records)
        if after:
            await method.__self__.save(after)
        return () if skipped is Step.FILES else None

    return breaking(perform=perform)


def hiding(error):
    async def call(method, node, *args, **options):
        with contextlib.suppress(error):
            return await method(*args, **options)

    return call


def save_in_part(method, node, record):
    return method(attrs.evolve(record, finished={}))


def save_too_soon(method, node, *args, before=None, after=None):
    return method(*args, before=after if before and after else before, after=after)


def merge_outputs(method, node, command):
    return method(attrs.evolve(command, stderr=command.stdout))


class MixesClusters(FakeProvider):
    async def machines(self, config):
        return await super().machines(CONFIG)


async def check(fake, config=CONFIG):
    script_fake(fake)
    return await check_provider(fake, config, simulated=True)


@pytest.mark.parametrize(
    ("provider", "broken"),
    [
        (LocksNothing, "locking"),
        (breaking(save=save_in_part), "records"),
        (breaking(perform=save_too_soon), "records_with_steps"),
        (skipping(Step.FILES), "observing"),
        (breaking(perform=hiding(CommandError)), "steps"),
        (breaking(run=hiding(asyncio.CancelledError)), "cancelling_commands"),
        (breaking(run=merge_outputs), "commands"),
        (breaking(download=lambda method, node, *args, into=False: method(*args)), "files"),
        (breaking(dial=lambda *_: asyncio.sleep(0, {})), "questions"),
        (skipping(Step.STOP), "stopping"),
        (skipping(Step.REMOVE), "cleaning"),
        (MixesClusters, "discovering"),
    ],
)
async def test_providers(provider, broken):
    assert (await check(provider())).failed == (broken,)


async def test_a_cluster_that_does_not_start_is_still_removed():
    fake = FakeProvider()
    fake.fail("worker-0", "start", times=10)
    report = await check(fake)
    assert report.failed == ("starting",)
    assert "skipped jobs: the cluster did not start" in str(report)
    assert (
        list(await fake.machines(CONFIG)) == ["head"]
        and not model_of(fake, "head", "default").record
    )


async def test_a_cancelled_suite_removes_its_cluster():
    async def cancel(*_):
        suite.cancel()
        await asyncio.Event().wait()

    fake = intercept(FakeProvider(), upload=cancel)
    suite = asyncio.create_task(check(fake))
    with pytest.raises(asyncio.CancelledError):
        await suite
    assert (
        list(await fake.machines(CONFIG)) == ["head"]
        and not model_of(fake, "head", "default").record
    )


async def test_an_existing_cluster_is_left_alone():
    fake = FakeProvider()
    async with Cluster(CONFIG, provider=fake) as cluster:
        await cluster.up()
        with pytest.raises(ConflictError, match="choose another cluster_name"):
            await check(fake)
        fake.outage("head")
        assert (await check(fake)).failed == ("absence",)
        fake.heal()
        assert (await cluster.status()).ready


async def test_the_config_must_have_one_worker():
    with pytest.raises(ConfigError, match="a head and one worker"):
        await check(FakeProvider(), attrs.evolve(CONFIG, min_workers=0))
