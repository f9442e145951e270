"""`sandbox.py CALL,... FAMILY,... COMMAND...` runs a command that is killed for any other system
call or family of sockets, and for what MemoryDenyWriteExecute forbids."""

import ctypes
import os
import socket
import struct
import sys
from mmap import PROT_EXEC, PROT_WRITE

_KILL_PROCESS, _ALLOW, _MASKED_EQUAL = 0x80000000, 0x7FFF0000, 7
_SHM_EXEC = 0o100000

calls, families, *command = sys.argv[1:]
# Such a call is allowed if one of these holds: (argument, mask, value).
conditions = {
    "socket": [(0, 0xFFFFFFFF, getattr(socket, name)) for name in families.split(",")],
    "mmap": [(2, PROT_WRITE, 0), (2, PROT_EXEC, 0)],
    "mprotect": [(2, PROT_EXEC, 0)],
    "pkey_mprotect": [(2, PROT_EXEC, 0)],
    "shmat": [(2, _SHM_EXEC, 0)],
}

seccomp = ctypes.CDLL("libseccomp.so.2")
seccomp.seccomp_init.restype = ctypes.c_void_p
rules = ctypes.c_void_p(seccomp.seccomp_init(ctypes.c_uint32(_KILL_PROCESS)))
for name in calls.split(","):
    number = seccomp.seccomp_syscall_resolve_name(name.encode())
    for argument, mask, value in conditions.get(name, [(0, 0, 0)]):
        condition = struct.pack("IIQQ", argument, _MASKED_EQUAL, mask, value)
        seccomp.seccomp_rule_add_array(rules, _ALLOW, number, bool(mask), condition)
assert seccomp.seccomp_load(rules) == 0
os.execv(command[0], command)
