"""What a process holds, to compare before and after."""

import asyncio
import gc
import os
import threading


async def holdings():
    """Tasks, threads and descriptors. The loop's own pool of threads is bounded, and left out."""
    # Transports close a turn or two of the loop after they are told to.
    await asyncio.sleep(0.2)
    threads = [each for each in threading.enumerate() if not each.name.startswith("asyncio_")]
    held = {
        "tasks": len(asyncio.all_tasks()),
        "threads": len(threads),
        "descriptors": len(os.listdir("/proc/self/fd")),
    }
    # Only now, so that what nobody closed is counted, and then warns.
    gc.collect()
    return held
