"""`sandbox.py CALL,CALL,... COMMAND...` runs a command that any other system call kills."""

import ctypes
import os
import sys

_KILL_PROCESS, _ALLOW = 0x80000000, 0x7FFF0000

seccomp = ctypes.CDLL("libseccomp.so.2")
seccomp.seccomp_init.restype = ctypes.c_void_p
rules = ctypes.c_void_p(seccomp.seccomp_init(ctypes.c_uint32(_KILL_PROCESS)))
for name in sys.argv[1].split(","):
    seccomp.seccomp_rule_add(rules, _ALLOW, seccomp.seccomp_syscall_resolve_name(name.encode()), 0)
assert seccomp.seccomp_load(rules) == 0
os.execv(sys.argv[2], sys.argv[2:])
