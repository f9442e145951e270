# For each alert: series with a sample a minute that must set it off, and others that must not.
# Each value is a series and its samples, in promtool's notation.
KvxferdDown:
  fires: {'up{job="kvxferd"}': 1x50 0x10}
  quiet: {'up{job="kvxferd"}': 1x59 0, 'up{job="other"}': 0x60}
KvxferdRestarting:
  fires: {kvxferd_process_start_time_seconds: 1x40 2 3 4x20}
  quiet: {kvxferd_process_start_time_seconds: 1x40 2x20}
KvxferdWedged:
  fires: {kvxferd_wedged_threads: 0x55 1x5}
  quiet: {kvxferd_wedged_threads: 0x59 1}
KvxferdReloadFailed:
  fires: {kvxferd_reload_failed: 0x50 1x10}
  quiet: {kvxferd_reload_failed: 1x50 0x10}
KvxferdLogsDropped:
  fires: {kvxferd_log_dropped_lines_total: 0x55 9x5}
  quiet: {kvxferd_log_dropped_lines_total: 0x20 9x40}
KvxferdDescriptorsLow:
  fires: {kvxferd_process_open_fds: 100x50 900x10, kvxferd_process_max_fds: 1024x60}
  quiet: {kvxferd_process_open_fds: 800x58 900x2, kvxferd_process_max_fds: 1024x60}
KvxferdNoRanks:
  fires: {kvxferd_ranks: 8x20 0x40}
  quiet: {kvxferd_ranks: 8x40 0x20}
KvxferdTransfersFailing:
  fires:
    'kvxferd_transfers_total{direction="send", outcome="success", reason="none"}': 0+90x60
    'kvxferd_transfers_total{direction="send", outcome="failure", reason="stalled"}': 0+10x60
  quiet:
    'kvxferd_transfers_total{direction="send", outcome="success", reason="none"}': 0+90x60
    'kvxferd_transfers_total{direction="send", outcome="failure", reason="stalled"}': 0+1x60
    'kvxferd_transfers_total{direction="send", outcome="failure", reason="cancelled"}': 0+50x60
    'kvxferd_transfers_total{direction="load", outcome="failure", reason="evicted"}': 0+50x60
KvxferdPeersDisagree:
  fires: {'kvxferd_transfers_total{direction="send", outcome="failure", reason="protocol"}': 0x55 1x5}
  quiet:
    'kvxferd_transfers_total{direction="send", outcome="failure", reason="mismatch"}': 0x20 1x40
    'kvxferd_transfers_total{direction="send", outcome="failure", reason="timeout"}': 0+1x60
KvxferdDeviceFault:
  fires: {'kvxferd_transfers_total{direction="load", outcome="failure", reason="device"}': 0x55 1x5}
  quiet: {'kvxferd_transfers_total{direction="load", outcome="failure", reason="device"}': 3x60}
KvxferdLinksBreaking:
  fires: {kvxferd_link_resumptions_total: 0+1x60}
  quiet: {kvxferd_link_resumptions_total: 0x55 2x5}
KvxferdBlocksHeld:
  fires: {'kvxferd_held_blocks_age_seconds{direction="send"}': 0x50 200x10}
  quiet: {'kvxferd_held_blocks_age_seconds{direction="send"}': 100x58 200x2}
KvxferdSlowTransfers:
  fires:
    'kvxferd_exposed_seconds_bucket{le="1.0"}': 0+80x60
    'kvxferd_exposed_seconds_bucket{le="10.0"}': 0+100x60
    'kvxferd_exposed_seconds_bucket{le="+Inf"}': 0+100x60
  quiet:
    'kvxferd_exposed_seconds_bucket{le="1.0"}': 0+95x60
    'kvxferd_exposed_seconds_bucket{le="10.0"}': 0+100x60
    'kvxferd_exposed_seconds_bucket{le="+Inf"}': 0+100x60
KvxferdSignalsLost:
  fires:
    'kvxferd_signals_total{outcome="accepted"}': 0+80x60
    'kvxferd_signals_total{outcome="ignored"}': 0+20x60
  quiet:
    'kvxferd_signals_total{outcome="accepted"}': 0+95x60
    'kvxferd_signals_total{outcome="ignored"}': 0+5x60
KvxferdGateLate:
  fires:
    'kvxferd_gate_deadlines_total{direction="load"}': 0+20x60
    'kvxferd_gate_wait_seconds_count{direction="load"}': 0+100x60
  quiet:
    'kvxferd_gate_deadlines_total{direction="load"}': 0+5x60
    'kvxferd_gate_wait_seconds_count{direction="load"}': 0+100x60
    'kvxferd_gate_deadlines_total{direction="send"}': 0x60
    'kvxferd_gate_wait_seconds_count{direction="send"}': 0x60
KvxferdHelperDown:
  fires: {'kvxferd_helper_up{helper="store"}': 1x55 0x5}
  quiet: {'kvxferd_helper_up{helper="store"}': 1x59 0}
KvxferdDiskErrors:
  fires: {'kvxferd_disk_errors_total{cause="full"}': 0x30 1+1x30}
  quiet: {'kvxferd_disk_errors_total{cause="damaged"}': 0x50 3x10}
