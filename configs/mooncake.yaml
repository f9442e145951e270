# A node that moves KV over RDMA, and shares its prefixes through Mooncake Store.
# Either part works without the other; see docs/rdma.md and docs/cluster-pool.md.
#
#   apt-get install libibverbs1 ibverbs-providers libcurl4 libnuma1
#   pip install 'mooncake-transfer-engine-non-cuda>=0.3.13.post1,<0.4'
#   kvxferd serve --config configs/mooncake.yaml

listen: 0.0.0.0:7440
advertise: 10.0.0.1:7440
auth:
  secret_file: /etc/kvxferd/secret

transport: mooncake             # auto also serves peers that have no RDMA device

mooncake:
  allow_open_ports: true        # Mooncake has no authentication; see docs/security.md
  protocol: rdma                # rdma | tcp
  devices: [mlx5_0, mlx5_1]     # leave it out to use all

pool:
  host_bytes: 8GiB

# Once for the cluster:
#   mooncake_master --rpc_port=50051
# On each node that lends the store memory, with that node's address as --host:
#   mooncake_client --host=10.0.0.2 --master_server_address=10.0.0.9:50051 \
#     --metadata_server=P2PHANDSHAKE --protocol=rdma --global_segment_size=64GB
store:
  kind: mooncake
  master: 10.0.0.9:50051
