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


class DropsPartOfTheRecord(FakeProvider):
    async def save(self, node, record):
        await super().save(node, attrs.evolve(record, finished={}))


class IgnoresFiles(FakeProvider):
    async def perform(self, node, step, context):
        if step is not Step.FILES:
            await super().perform(node, step, context)


class HidesFailures(FakeProvider):
    async def perform(self, node, step, context):
        with contextlib.suppress(CommandError):
            await super().perform(node, step, context)


class SwallowsCancelling(FakeProvider):
    async def run(self, node, command):
        with contextlib.suppress(asyncio.CancelledError):
            return await super().run(node, command)


class LosesErrors(FakeProvider):
    async def run(self, node, command):
        return await super().run(node, attrs.evolve(command, stderr=command.stdout))


class IgnoresInto(FakeProvider):
    async def download(self, node, source, target, *, into):
        await super().download(node, source, target, into=False)


class NeverStops(FakeProvider):
    async def perform(self, node, step, context):
        if step is not Step.STOP:
            await super().perform(node, step, context)


class NeverCleans(FakeProvider):
    async def perform(self, node, step, context):
        if step is not Step.REMOVE:
            await super().perform(node, step, context)


class MixesClusters(FakeProvider):
    async def discover(self, config):
        return await super().discover(CONFIG)


async def check(fake, config=CONFIG):
    script_fake(fake)
    return await check_provider(fake, config, simulated=True)


@pytest.mark.parametrize(
    ("provider", "broken"),
    [
        (LocksNothing, "locking"),
        (DropsPartOfTheRecord, "records"),
        (IgnoresFiles, "observing"),
        (HidesFailures, "steps"),
        (SwallowsCancelling, "cancelling_commands"),
        (LosesErrors, "commands"),
        (IgnoresInto, "files"),
        (NeverStops, "stopping"),
        (NeverCleans, "cleaning"),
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
    assert await fake.discover(CONFIG) == []


async def test_a_cancelled_suite_removes_its_cluster():
    class Cancels(FakeProvider):
        async def upload(self, *_):
            suite.cancel()
            await asyncio.Event().wait()

    fake = Cancels()
    suite = asyncio.create_task(check(fake))
    with pytest.raises(asyncio.CancelledError):
        await suite
    assert await fake.discover(CONFIG) == []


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
