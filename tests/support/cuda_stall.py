"""Stalls a stream of a real GPU: it waits until the host raises a number in pinned memory."""

import contextlib
import ctypes
import threading
from ctypes import byref, c_uint32, c_uint64, c_void_p

import torch

from support.waiting import WAIT_SECONDS

_AT_LEAST = 0  # CU_STREAM_WAIT_VALUE_GEQ


class CudaStall:
    def __init__(self):
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._number = torch.zeros(1, dtype=torch.int32, pin_memory=True)
        self._stalls = 0
        torch.cuda.synchronize()  # which gives this thread the context that the driver's calls need

    @contextlib.contextmanager
    def holding(self, stream):
        """Lets go after a while, so that a call which waits for the stream fails its test."""
        self._stalls += 1
        number, address, overdue = self._stalls, c_uint64(), threading.Event()
        self._call("cuMemHostGetDevicePointer_v2", byref(address), c_void_p(self._address), 0)
        self._call("cuStreamWaitValue32_v2", c_void_p(stream), address, c_uint32(number), _AT_LEAST)

        def let_go():
            c_uint32.from_address(self._address).value = number

        def give_up():
            overdue.set()
            let_go()

        timer = threading.Timer(WAIT_SECONDS, give_up)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
            let_go()
            assert not overdue.is_set(), f"something waited {WAIT_SECONDS} s for the stalled stream"

    @property
    def _address(self):
        return self._number.data_ptr()

    def _call(self, name, *arguments):
        status = getattr(self._driver, name)(*arguments)
        assert status == 0, f"{name} failed with {status}"
