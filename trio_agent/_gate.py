"""The gate that nothing passes once a reply is stopped."""

import trio


def is_stopped() -> bool:
    """Whether this task is cancelled, or is past a deadline that trio has yet to notice."""
    return trio.current_effective_deadline() <= trio.current_time()


async def launch_gate() -> None:
    """Raise `Cancelled` if nothing may start any more; otherwise return without yielding.

    trio runs a task spawned into a cancelled nursery up to its first checkpoint, and a task that
    was woken before a cancel runs after it. So this has to stand in the same task step as the
    first line of what it guards, after everything that waits.
    """
    while is_stopped():
        await trio.lowlevel.checkpoint()
