"""Which ports nodes get."""

import attrs
import pytest

from raycluster_sdk import ConfigError, Plan, StalePlanError
from raycluster_sdk.model.record import Record, Roster
from raycluster_sdk.model.state import Head, Node, NodeState
from raycluster_sdk.node.start_flags import port_variables, start_parameters
from raycluster_sdk.updater.decide.ports import PortChooser
from raycluster_sdk.updater.decide.resolve import Layout
from raycluster_sdk.updater.decide.snapshot import Snapshot
from tests.support.clusters import hosts
from tests.support.drivers import altering, model_of

ROSTER = Roster(cluster_id="x", generation=1, head="h", members=())


def chosen(config, machine=None, **facts):
    layout = Layout(config)
    specs = {name: layout.spec(name) for name in layout.logins}
    states = {name: NodeState(machine=machine or name, **facts) for name in specs}
    chooser = PortChooser(Snapshot(layout=layout, specs=specs, states=states))
    return {name: dict(chooser.ports(name)) for name in specs}


def every_port(ports):
    services = [port for name, port in ports.items() if not name.endswith("_worker")]
    return services + list(range(ports["min_worker"], ports["max_worker"] + 1))


def test_by_default_a_worker_needs_only_rays_documented_range():
    ports = chosen(hosts("a"))
    assert sorted(every_port(ports["a"])) == list(range(10002, 20000))
    outside = {port for port in every_port(ports["h"]) if port not in range(10002, 20000)}
    assert outside == {6379, 8265, 10001, 44217, 44227}


def test_with_an_automatic_port_workers_take_any_but_the_agent_gets_a_real_one():
    ports = chosen(hosts("ab", ray={"port": "auto", "dashboard_port": "auto"}), machine="one")
    assert {(each["min_worker"], each["max_worker"]) for each in ports.values()} == {(0, 0)}
    assert len({each["agent"] for each in ports.values()} - {0}) == 3


@pytest.mark.parametrize("port", [6379, "auto"])
def test_nodes_on_one_machine_divide_the_range_and_pass_over_busy_ports(port):
    config = hosts("ab", ray={"port_range": "20000-20119", "port": port})
    ports = chosen(config, machine="one", busy_ports=frozenset({20039, 20119}))
    used = [port for each in ports.values() for port in every_port(each)]
    assert len(used) == len(set(used))
    assert set(used) - {port} == set(range(20000, 20119)) - {20039}


def test_a_port_that_is_set_by_name_stays_and_is_kept_out_of_the_workers_range():
    params = {"worker_start_params": {"node-manager-port": 12000}}
    ports = chosen(hosts("a", ray={"port": 6379, "dashboard_port": 18265, **params}))
    assert (ports["a"]["node_manager"], ports["a"]["min_worker"]) == (12000, 12001)
    assert (ports["h"]["dashboard"], ports["h"]["max_worker"]) == (18265, 18264)


def test_the_users_worker_ports_are_left_to_them():
    params = {"min-worker-port": 20050, "max-worker-port": 20099}
    config = hosts("a", ray={"port_range": "20000-20099", "worker_start_params": params})
    assert sorted(chosen(config)["a"].values()) == list(range(20044, 20050))
    ports = chosen(hosts("a", ray={"worker_start_params": params}))["a"]
    assert ports == {"agent": 52365, "metrics": ports["metrics"]}
    wide = {"min-worker-port": 10002, "max-worker-port": 40000}
    assert chosen(hosts("a", ray={"worker_start_params": wide}))["a"] == {"agent": 52365}


def test_start_commands_may_add_rays_usual_flags_to_the_generated_command():
    ports = chosen(hosts("a", worker_start_ray_commands=["$RAY_START_COMMAND"]))
    assert ports["a"] == {"agent": 52365, "min_worker": 10002, "max_worker": 19999}


def test_clusters_that_share_hosts_begin_with_different_ports():
    first = chosen(hosts("a"))["a"]
    second = chosen(hosts("a", ray={"port": 6380}))["a"]
    assert set(first.values()).isdisjoint(second.values())
    assert set(every_port(second)) < set(range(10002, 20000))


def test_a_restart_keeps_the_ports_that_the_node_itself_holds():
    config = hosts("", ray={"port_range": "20000-20099", "port": "auto"})
    before = chosen(config)["h"]
    held = frozenset(before.values())
    record = Record(roster=ROSTER, ports=before)
    assert chosen(config, record=record, starting=True, busy_ports=held)["h"] == before


def test_a_range_that_is_too_small_for_a_machines_nodes_is_refused():
    with pytest.raises(ConfigError, match=r"4 nodes share its machine.*Widen ray\.port_range"):
        chosen(hosts("abc", ray={"port_range": "20000-20031"}), machine="one")


def test_every_chosen_port_reaches_ray():
    config = hosts("", ray={"port_range": "20000-20099"})
    ports = chosen(config)["h"]
    state = NodeState(record=Record(roster=ROSTER, ports=ports))
    node = Node(Layout(config).spec("h"), state, Head())
    given = {*start_parameters(node, "/tmp").values(), *map(int, port_variables(node).values())}
    assert given >= set(ports.values())


async def test_ports_are_in_the_plan_and_stay_from_one_start_to_the_next(connect, fake):
    config = hosts("a", ray={"port": "auto", "dashboard_port": "auto"})
    cluster = connect(config)
    plan = Plan.from_json((await cluster.plan()).to_json())
    planned = {action.node: action.ports for action in plan.actions}
    assert planned["h"]["gcs"] in range(20000, 32000) and planned["a"]["agent"]
    for change in (lambda: cluster.apply(plan), lambda: cluster.up(restart=["h"])):
        await change()
        assert {name: model_of(fake, name).record.ports for name in "ha"} == planned


async def test_a_plan_is_stale_once_another_has_taken_its_port(connect, fake):
    cluster = connect(hosts("", ray={"port": "auto"}))
    plan = await cluster.plan()
    taken = frozenset({plan.actions[0].ports["gcs"]})
    altering(fake, lambda node, state: attrs.evolve(state, busy_ports=taken))
    with pytest.raises(StalePlanError, match="node h"):
        await cluster.apply(plan)
