"""NVIDIA's own compilers take the kernel, with no GPU."""

import platform

import pytest
from support import cuda_compiler
from support.devices import HARDWARE

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64", reason=f"{HARDWARE}the compilers' wheels are for x86-64"
)


def test_the_shipped_ptx_is_that_of_the_source():
    is_current = cuda_compiler.compile_ptx() == cuda_compiler.shipped_ptx()
    assert is_current, "run `make kernel`"


@pytest.mark.parametrize("architecture", ["sm_70", "sm_80", "sm_90"])
def test_it_assembles_and_keeps_to_its_registers(architecture, tmp_path):
    report = cuda_compiler.assemble(cuda_compiler.shipped_ptx(), architecture, tmp_path)
    assert " 0 bytes stack frame, 0 bytes spill stores" in report


def test_it_moves_whole_words_of_global_memory():
    ptx = cuda_compiler.shipped_ptx()
    assert min(ptx.count("ld.global.v4.u32"), ptx.count("st.global.v4.u32")) >= 4
