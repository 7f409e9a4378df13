import math
import random

import attrs
import pytest

from raycluster_sdk.autoscale import GroupView, NodeView, View, default_policy

CPU, GPU = {"CPU": 1}, {"GPU": 1}
SMALL, WITH_GPU = {"CPU": 4}, {"CPU": 8, "GPU": 2}


def node(name, group="cpu", size=SMALL, **fields):
    return NodeView(name=name, group=group, resources=size, **fields)


def view(*nodes, groups=None, least=0, most=10, **fields):
    sizes = groups or {"gpu": WITH_GPU, "cpu": SMALL}
    return View(
        nodes=(NodeView(name="head"), *nodes),
        groups={
            name: GroupView(
                running=sum(each.group == name for each in nodes),
                min_workers=least if name == "cpu" else 0,
                max_workers=most,
                resources=size,
            )
            for name, size in sizes.items()
        },
        **fields,
    )


def counts(*nodes, **fields):
    return {name: n for name, n in default_policy(view(*nodes, **fields)).counts.items() if n}


@pytest.mark.parametrize(
    ("pending", "expected"),
    [
        ([], {}),
        ([{}], {}),
        ([CPU] * 4, {"cpu": 1}),
        ([CPU] * 9, {"cpu": 3}),
        ([{"CPU": 0.1}] * 40, {"cpu": 1}),
        ([{"CPU": 3}] * 2, {"cpu": 2}),
        ([{"CPU": 1, "GPU": 0}], {"cpu": 1}),
        ([{"CPU": 6}], {"gpu": 1}),
        ([GPU] * 3, {"gpu": 2}),
        ([*[CPU] * 8, GPU], {"gpu": 1}),
    ],
)
def test_pending_work_gets_the_fewest_fitting_workers(pending, expected):
    assert counts(pending=pending) == expected


def test_free_room_is_used_first():
    half = node("a", used={"CPU": 2})
    assert counts(half, pending=[CPU] * 2) == {"cpu": 1}
    assert counts(half, pending=[CPU] * 3) == {"cpu": 2}


def test_work_spills_to_another_group_at_the_maximum():
    assert counts(pending=[CPU] * 12, most=1) == {"cpu": 1, "gpu": 1}


def test_the_minimum_is_made_up_and_takes_work():
    assert counts(least=2, pending=[CPU] * 8) == {"cpu": 2}


@pytest.mark.parametrize(
    ("strategy", "bundles", "expected"),
    [
        ("PACK", [{"CPU": 2}] * 3, {"cpu": 2}),
        ("SPREAD", [CPU] * 3, {"cpu": 1}),
        ("STRICT_SPREAD", [CPU] * 3, {"cpu": 3}),
        ("STRICT_SPREAD", [CPU, GPU], {"cpu": 1, "gpu": 1}),
        ("STRICT_PACK", [{"CPU": 2}] * 2, {"cpu": 1}),
        ("STRICT_PACK", [{"CPU": 2}] * 3, {"gpu": 1}),
    ],
)
def test_placement_strategies(strategy, bundles, expected):
    assert counts(placement_groups=[(strategy, bundles)]) == expected


@pytest.mark.parametrize(
    "group", [("STRICT_SPREAD", [GPU] * 3), ("STRICT_PACK", [GPU] * 3), ("PACK", [GPU] * 5)]
)
def test_a_placement_group_that_cannot_be_whole_starts_nothing(group):
    decision = default_policy(view(placement_groups=[group] * 2, most=2))
    assert (decision.counts, decision.unmet) == ({"cpu": 0, "gpu": 0}, (GPU,))


def test_only_what_can_never_run_is_unmet():
    full = node("a", used=SMALL)
    waiting = {"pending": [CPU, {"CPU": 5}, GPU], "placement_groups": [("PACK", [CPU])]}
    decision = default_policy(view(full, groups={"cpu": SMALL}, most=1, **waiting))
    assert decision.unmet == (GPU, {"CPU": 5})


def test_a_request_counts_busy_resources_and_adds_to_no_backlog():
    full = node("a", used=SMALL)
    assert counts(full, requested=[CPU] * 4) == {"cpu": 1}
    assert counts(full, requested=[CPU] * 8, pending=[CPU] * 4) == {"cpu": 2}
    assert default_policy(view(requested=[GPU] * 3, most=1)).unmet == (GPU,)


@pytest.mark.parametrize(
    ("running", "speed", "expected"), [(0, 1, 5), (10, 1, 20), (10, 0.1, 15), (10, 2.55, 36)]
)
def test_upscaling_speed(running, speed, expected):
    nodes = [node(f"n{i}", used=SMALL) for i in range(running)]
    limits = {"groups": {"cpu": SMALL}, "most": 100, "upscaling_speed": speed}
    assert counts(*nodes, pending=[SMALL] * 80, **limits) == {"cpu": expected}
    assert counts(*nodes, requested=[SMALL] * 80, **limits) == {"cpu": 80}


def test_a_group_of_unknown_size_is_tried_once_and_last():
    unknown = {"CPU": math.inf, "GPU": math.inf}
    assert counts(groups={"new": unknown}, pending=[CPU] * 50) == {"new": 1}
    declared = {"new": unknown, "gpu": {"CPU": math.inf, "GPU": 1, "A100": 1}}
    assert counts(groups=declared, pending=[{"CPU": 1, "GPU": 1}] * 3) == {"gpu": 3}
    assert counts(groups=declared, pending=[CPU]) == {"new": 1}


def test_the_longest_idle_go_down_to_the_minimum():
    nodes = [node("a", idle_s=400), node("b", idle_s=900), node("c", idle_s=299), node("d")]
    assert default_policy(view(*nodes)).release == ("b", "a")
    decision = default_policy(view(*nodes, least=3))
    assert (decision.counts["cpu"], decision.release) == (3, ("b",))
    assert default_policy(view(node("d"), idle_timeout_s=0)).release == ()


@pytest.mark.parametrize(
    "demand", [{"pending": [CPU]}, {"requested": [CPU]}, {"placement_groups": [("PACK", [CPU])]}]
)
def test_demand_holds_only_the_idle_workers_that_it_needs(demand):
    decision = default_policy(view(node("a", idle_s=400), node("b", idle_s=900), **demand))
    assert decision.release == ("b",)


def test_a_small_host_stays_while_its_group_is_asked_for_more():
    small = node("a", size=CPU, idle_s=900)
    for most in (1, 2):
        given = view(small, groups={"cpu": SMALL}, pending=[SMALL], most=most)
        assert default_policy(given).release == ()


@pytest.mark.parametrize("seed", range(100))
def test_decisions_keep_their_bounds_and_come_to_rest(seed):
    rng = random.Random(seed)

    def shapes(most):
        kinds = [CPU, GPU, {"CPU": 3}, {"CPU": 0.5, "GPU": 0.5}, {"CPU": 9}]
        return rng.choices(kinds, k=rng.randint(0, most))

    strategy = rng.choice(["PACK", "STRICT_PACK", "STRICT_SPREAD"])
    demand = {"pending": shapes(20), "requested": shapes(4)}
    demand |= {"placement_groups": [(strategy, shapes(4))], "least": rng.randint(0, 2), "most": 7}
    nodes, history = [node(f"n{i}", idle_s=900) for i in range(rng.randint(0, 7))], []
    for turn in range(8):
        given = view(*nodes, **demand)
        before = attrs.asdict(given)
        decision = default_policy(given)
        assert attrs.asdict(given) == before
        nodes = [each for each in nodes if each.name not in decision.release]
        for name, group in given.groups.items():
            assert group.min_workers <= decision.counts[name] <= group.max_workers
            new = range(decision.counts[name] - group.running)
            nodes += [node(f"{name}{turn}-{i}", name, group.resources, idle_s=900) for i in new]
        history.append(decision.counts)
    assert history[-1] == history[-2] == history[-3]
