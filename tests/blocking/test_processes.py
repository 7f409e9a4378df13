"""Interrupts, exits and forks, each in a Python of its own."""

import json

import pytest

SLOW_TO_CLEAN = """
        class SlowToClean(FakeProvider):
            slow, cleaning_s, cleaned = True, 0.3, False

            async def slowly(self, method, node, step, *rest, **records):
                if self.slow and step.name == "start":
                    self.slow = False
                    os.kill(os.getpid(), signal.SIGINT)
                    try:
                        await asyncio.sleep(600)
                    finally:
                        if self.cleaning_s > 100:
                            os.kill(os.getpid(), signal.SIGINT)
                        await asyncio.sleep(self.cleaning_s)
                        self.cleaned = True
                return await method(step, *rest, **records)

        from tests.support.drivers import intercept

        fake = SlowToClean()
        intercept(fake, perform=fake.slowly)
        cluster = Cluster(config, provider=fake)

        async def in_a_loop():
            cluster.up()
"""


@pytest.mark.parametrize("call", ["cluster.up()", "asyncio.run(in_a_loop())"])
def test_an_interrupt_waits_for_the_clean_up_and_the_cluster_recovers(script, call):
    code = f"""{SLOW_TO_CLEAN}
        try:
            {call}
        except KeyboardInterrupt:
            print(fake.cleaned, cluster.status().ready)
        cluster.up()
        print(cluster.status().ready, bool(cluster.plan()))
    """
    assert script(code) == ["True False", "True False"]


def test_a_second_interrupt_stops_waiting(script):
    code = f"""{SLOW_TO_CLEAN}
        fake.cleaning_s = 600
        try:
            cluster.up()
        except KeyboardInterrupt:
            print(fake.cleaned)
    """
    assert script(code) == ["False"]


def test_an_interrupted_run_job_takes_its_cluster_down(script):
    code = """
        from tests.support.drivers import intercept

        async def interrupting(method, head):
            api = await method()
            if await api.jobs() and not sent:
                sent.append(os.kill(os.getpid(), signal.SIGINT))
            return api

        fake, sent = intercept(FakeProvider(), ray_api=interrupting), []
        fake.on_job("train", seconds=600)
        try:
            run_job(config, "train", provider=fake)
        except KeyboardInterrupt:
            print(*(action.kind for action in Cluster(config, provider=fake).plan().actions))
    """
    assert script(code) == ["create create"]


def test_a_script_may_leave_everything_open(script):
    code = """
        fake.on_job("serve", logs="up\\n", seconds=600)
        cluster = Cluster(config, provider=fake, on_event=lambda event: None)
        events = cluster.events()
        cluster.up()
        lines = cluster.submit("serve").follow()
        scaling = cluster.autoscale(interval=0.01)
        scaling.__enter__()
        print(next(lines), end="")
    """
    assert script(code) == ["up"]


def test_threads_may_outlive_the_main_one(script):
    code = """
        def late():
            threading.main_thread().join()
            cluster.upload(os.__file__, "~/")
            print("uploaded")

        cluster = Cluster(config)
        cluster.up()
        threading.Thread(target=late).start()
    """
    assert script(code) == ["uploaded"]


def test_a_forked_child_leaves_the_parents_connections_alone(script):
    code = """
        import aiohttp

        class Connected(FakeProvider):
            async def open(self):
                self.session = aiohttp.ClientSession()

            async def close(self):
                await self.session.close()

        heard = []
        cluster = Cluster(config, provider=Connected(), on_event=heard.append)
        cluster.up()
        heard.clear()
        for uses_cluster in (False, True):
            if not os.fork():
                if uses_cluster:
                    print(*cluster.scale(2).succeeded, type(heard[-1]).__name__)
                sys.exit()
            assert os.wait()[1] == 0
        print(cluster.status().ready, cluster.provider.session.closed)
    """
    assert script(code) == ["worker-1 ApplyFinished", "True False"]


def test_an_exit_handler_may_use_a_cluster(script):
    code = """
        import atexit

        cluster = Cluster(config)
        cluster.up()
        atexit.register(lambda: print(cluster.upload(os.__file__, "~/"), *cluster.down().succeeded))
    """
    assert sorted(script(code)[0].split()) == ["None", "head", "worker-0"]


@pytest.mark.slow
def test_real_ray_with_an_interrupt_a_fork_and_no_close(script, rack):
    slow = "[ -e tried ] || { touch tried; echo begun; sleep 600; }"
    config = rack.config_dict(workers=(), setup_commands=[slow])
    code = """
        import atexit, json
        from raycluster_sdk.events import Output

        def interrupt(event):
            if isinstance(event, Output) and event.line == "begun":
                os.kill(os.getpid(), signal.SIGINT)

        cluster = Cluster(ClusterConfig.from_dict(json.loads(sys.argv[1])), on_event=interrupt)
        try:
            try:
                cluster.up()
            except KeyboardInterrupt:
                running = cluster.run("cat /proc/*/comm", check=False).stdout.split()
                print("sleeping:", "sleep" in running)
            cluster.up()
            job = cluster.submit("echo one; sleep 1; echo two")
            print([line for line in job.follow() if len(line) == 4], flush=True)
        except BaseException:
            cluster.down()
            raise
        url = cluster.dashboard_url()
        for uses_cluster in (False, True):
            if not os.fork():
                if uses_cluster:
                    print("child:", "two" in job.logs(), cluster.dashboard_url() != url)
                sys.exit()
            assert os.wait()[1] == 0
        print("parent:", cluster.status().ready, cluster.dashboard_url() == url)
        atexit.register(cluster.down)
    """
    assert script(code, json.dumps(config)) == [
        "sleeping: False",
        r"['one\n', 'two\n']",
        "child: True True",
        "parent: True True",
    ]
    assert rack[0].processes() == {}
    # One login each for the parent and a child, so no child broke the parent's connection.
    assert rack[0].sshd_log().count("Accepted ") == 2
