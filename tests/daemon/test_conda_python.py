"""conda's Python is built for an old glibc, and lacks some of Linux's names."""

from support.credentials import Volume, new_files
from support.kv import TARGET, TOKENS
from support.waiting import succeed
from support.wrapper import python_behind

WITHOUT_THEM = """
import fcntl, os, socket
lacking = "memfd_create", "MFD_", "F_SEAL_", "F_ADD_SEALS", "F_GET_SEALS", "TCP_NOTSENT_LOWAT"
for module in (fcntl, os, socket):
    for name in [name for name in vars(module) if name.startswith(lacking)]:
        delattr(module, name)
"""


def test_a_daemon_with_a_pool_and_tls_runs_without_them(cluster, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_THEM)
    auth = Volume(cluster.folder, new_files("tls")).auth
    with python_behind(tmp_path, "env", f"PYTHONPATH={tmp_path}"):
        _, _, prefill, decode = cluster.pair(
            auth=auth, transport="tcp", pool={"host_bytes": "4MiB"}
        )
    succeed(prefill.offer("r"), decode.fetch("r", prefill), prefill.keep("kept", [40]))
    decode.assert_holds(("r", TARGET, 0, TOKENS))
