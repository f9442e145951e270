"""Runs seeds one after another, and reports those that fail."""

import gc
import time
import traceback
import warnings

from simulator import daemon
from simulator.kernel import Kernel
from simulator.world import World


def run(seeds, story, digests, failures_max):
    """Returns whether all were clean."""
    kernel, began, failures, count = Kernel(), time.process_time(), 0, 0
    daemon.redirect(kernel)
    warnings.filterwarnings("ignore", "coroutine .* was never awaited")  # of a killed daemon
    gc.freeze()
    gc.disable()  # destructors close sockets, so they must not run at a time that no seed chose
    for count, seed in enumerate(seeds, start=1):
        failures += not _run_one(seed, kernel, story, digests)
        gc.collect(0 if count % 500 else 2)
        if failures == failures_max:
            break
    each_ms = (time.process_time() - began) / count * 1000
    print(f"{count} seeds, {failures} failed, {each_ms:.1f} ms of CPU time each")
    return not failures


def _run_one(seed, kernel, story, digests):
    world = World(seed, kernel)
    try:
        world.run()
    except Exception as error:  # noqa: BLE001
        print(f"seed {seed} failed: {error!r}\nreplay: make simulate FIRST={seed} SEEDS=1")
        if story:
            traceback.print_exc()
        return False
    finally:
        if digests:
            print(f"seed {seed}: {world.digest():08x}")
        for now, what, fields in world.notes if story else ():
            print(f"{now:.6f} {what}", *(f"{name}={value}" for name, value in fields.items()))
        world.close()
    return True
