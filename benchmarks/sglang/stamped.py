"""Launches SGLang so that it notes when each forward pass begins and ends, with any back end.

The lines go to the file that KVXFERD_BENCH_STEPS names. SGLang's workers import this file again.
"""

import os
import time
from typing import Any

import sglang_serving.serve  # noqa: F401
from sglang.srt.managers.tp_worker import TpModelWorker

_forward = TpModelWorker.forward_batch_generation


def _stamped(worker: Any, batch: Any, **options: Any) -> Any:
    began = time.monotonic()
    result = _forward(worker, batch, **options)
    with open(os.environ["KVXFERD_BENCH_STEPS"], "a") as steps:
        print(int(batch.forward_mode.is_extend()), began, time.monotonic(), file=steps)
    return result


TpModelWorker.forward_batch_generation = _stamped

if __name__ == "__main__":
    from sglang.cli.main import main

    main()
