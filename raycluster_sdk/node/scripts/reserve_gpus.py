"""Run on a head with `reserve` or `free`. A placement group keeps its GPUs from all work."""

import sys

import ray

NAME = "raycluster-handover"
HEAD = "node:__internal_head__"

# Ray leaves drivers of such a namespace out of its list of jobs.
ray.init("auto", namespace="_ray_internal_raycluster", log_to_driver=False)
try:
    group = ray.util.get_placement_group(NAME)
except ValueError:
    group = None
if sys.argv[1] == "free":
    if group:
        ray.util.remove_placement_group(group)
else:
    head = next(x["Resources"] for x in ray.nodes() if x["Alive"] and HEAD in x["Resources"])
    bundles = [{"GPU": head["GPU"], HEAD: 0.001}]
    group = group or ray.util.placement_group(bundles, name=NAME, lifetime="detached")
    if not group.wait(60):
        sys.exit("the head's GPUs are in use already")
