"""Compressing a stream to a node where the link is slower than gzip.

Buffers on the way hide a slow link for megabytes, so the link is timed: the first few blocks go in
one burst, and the node says when they have arrived. scripts/inflate.sh reads the result:

    trial SIZE\n  so many bytes of gzip, whose arrival is confirmed; left out of a short stream
    gzip\n or plain\n, and the rest of the stream in that form
"""

from __future__ import annotations

import functools
import time
import zlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable

from raycluster_sdk.files.local import BLOCK, Stop, off_loop

PLAIN = b"plain\n"
# Less than this is not worth a process on the node.
SMALLEST = 32 * 1024
# In bytes a second. It is about what one core compresses at this level.
_FAST_LINK = 30e6
_LEVEL = 5
_SAMPLE = 4096
_GZIP = 31


async def compressed(
    blocks: AsyncIterator[bytes], arrived: Callable[[], Awaitable[object]]
) -> AsyncGenerator[bytes]:
    """`arrived` waits until the receiver has confirmed the trial."""
    trial, taken = bytearray(), 0
    async for block in blocks:
        if not taken and len(block) < SMALLEST:
            yield PLAIN + block
            async for rest in blocks:
                yield rest
            return
        trial += await off_loop(functools.partial(_gzip, block))
        taken += len(block)
        if len(trial) >= BLOCK or taken >= 3 * BLOCK:
            break
    else:
        yield b"gzip\n" + trial if trial else PLAIN
        return

    began = time.perf_counter()
    yield b"trial %d\n%s" % (len(trial), trial)
    await arrived()
    if len(trial) / (time.perf_counter() - began) >= _FAST_LINK:
        yield PLAIN
        async for block in blocks:
            yield block
        return
    # gzip fails on empty input, so an empty member comes first, in case no block is left.
    yield b"gzip\n" + zlib.compress(b"", wbits=_GZIP)
    async for block in blocks:
        yield await off_loop(functools.partial(_gzip, block))


async def uncompressed(blocks: AsyncIterator[bytes]) -> AsyncGenerator[bytes]:
    """The same format, for a node without gzip."""
    yield PLAIN
    async for block in blocks:
        yield block


def _gzip(block: bytes, _: Stop) -> bytes:
    """One member. A block whose samples do not shrink is only stored, which is quick."""
    step = max(len(block) // 4, _SAMPLE)
    sample = b"".join(block[at : at + _SAMPLE] for at in range(step // 2, len(block), step))
    is_dense = len(zlib.compress(sample, 1)) > 0.9 * len(sample)
    return zlib.compress(block, 0 if is_dense else _LEVEL, _GZIP)
