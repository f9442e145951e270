# An Ascend node that shares its prefixes through MemCache; see docs/cluster-pool.md.
#
#   pip install 'memcache-hybrid>=1.3,<1.4'
#   source /usr/local/Ascend/ascend-toolkit/set_env.sh
#   kvxferd serve --config configs/memcache.yaml

pool:
  host_bytes: 8GiB

# Once for the cluster:
#   MMC_META_CONFIG_PATH=/etc/memcache/mmc-meta.conf \
#     python -c 'from memcache_hybrid import MetaService; MetaService.main()'
# The package has samples of both files, in memcache_hybrid/config.
store:
  kind: memcache
  config_file: /etc/memcache/mmc-local.conf   # names the meta service, the protocol and the memory to lend
  device_id: 0
