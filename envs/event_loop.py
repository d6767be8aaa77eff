"""The loop on which a process awaits users' coroutines. There is one, since a connection belongs to its loop."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Awaitable
from typing import Any

_loop: asyncio.AbstractEventLoop | None = None
_starting = threading.Lock()


def await_in_background(awaitable: Awaitable) -> concurrent.futures.Future:
    global _loop

    async def wait() -> Any:
        try:
            return await awaitable
        except SystemExit as error:  # It would stop the loop for everyone.
            raise RuntimeError(repr(error)) from error

    with _starting:
        if _loop is None:
            _loop = asyncio.new_event_loop()
            # Every agent may wait for a reply in `asyncio.to_thread`, and the default pool has only a few threads.
            _loop.set_default_executor(concurrent.futures.ThreadPoolExecutor(100_000))
            threading.Thread(target=_loop.run_forever, daemon=True).start()
    return asyncio.run_coroutine_threadsafe(wait(), _loop)
