"""Many nodes: thousands on the fake, and a hundred real SSH hosts."""

from tests.benchmarks.figures import probe
from tests.support.rack import Rack

FAKE_SIZES = (100, 1_000, 10_000)
HOSTS = 100
DESCRIPTORS = 1024


async def fake_nodes(figures, _folder):
    for _ in range(figures.runs):
        for size in FAKE_SIZES:
            for work, found in (await probe("fake", size=size)).items():
                figures.add((work, size), **found)


async def real_hosts(figures, _folder):
    with Rack(HOSTS) as rack:
        config = rack.config_dict(workers=range(1, HOSTS))
        for _ in range(figures.runs):
            for work, found in (await probe("hosts", config=config, limit=DESCRIPTORS)).items():
                figures.add(work, **found)
