"""Has Mooncake's topology list an RDMA device. Its engine finds none, and so runs on TCP."""

import json
import sys

if any("mooncake.transfer_engine:" in word for word in sys.orig_argv):
    from mooncake.engine import TransferEngine

    TransferEngine.get_local_topology = lambda self, device_name="": json.dumps(
        {"cpu:0": [["mlx5_0"], []]}
    )
