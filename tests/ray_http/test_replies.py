from raycluster_sdk.ray_http import replies

GROUP = "05d5a2ddd0b4cb54e3604e915a2302000000"


def load(report, *nodes):
    reply = {"data": {"clusterStatus": {"time": 7, "loadMetricsReport": report}}}
    return replies.load(reply, nodes)


def test_there_is_no_load_before_the_first_report():
    assert replies.load({"data": {"clusterStatus": None}}, []) is None


def test_work_that_waits_for_its_placement_group_is_no_demand_for_a_node():
    inside = [{f"CPU_group_{GROUP}": 1}, {f"bundle_group_0_{GROUP}": 0.001, "node:10.0.0.1": 1}]
    demand = [[shape, 2] for shape in (*inside, {"user_group_a": 1})]
    assert load({"resourceDemand": demand}).pending == ({"user_group_a": 1},) * 2


def test_names_in_use_are_told_apart_and_found_by_id_or_address():
    totals = {"GPU": 1, "gpu": 1, "my_res": 1, "myres": 1, "accelerator_type:A10G": 1}
    usage = {"GPU": [1, 1], "gpu": [0, 1], "myRes": [0.5, 1], "myres": [0, 1]}
    usage["acceleratorType:A10G"] = [0.001, 1]
    nodes = [{"node_id": n, "node_ip": f"ip{n}", "resources_total": totals} for n in "abc"]
    used = {"GPU": 1, "my_res": 0.5, "accelerator_type:A10G": 0.001}
    assert load({"usageByNode": {"a": usage, "ipb": usage}}, *nodes).used == {"a": used, "b": used}
