"""The limit on each input. docs/client.md and docs/protocol.md state them for users."""

NAME_BYTES_MAX = 512  # a request id, a model, an engine's name
TAG_BYTES_MAX = 256
DETAIL_CHARS_MAX = 2000
LAYERS_MAX = 512
LABEL_CHARS_MAX = 64  # the name of a plane, a group or a format
PLANES_MAX = 64  # different ones in a layout; each part of one counts
PLANES_PER_LAYER_MAX = 16
GROUPS_MAX = 16
RANKS_MAX = 4096  # each of tp_size, pp_size and dp_size
BLOCK_BYTES_MAX = 1 << 30  # one plane of one block
POOL_BLOCKS_MAX = 1 << 28
POOL_BYTES_MAX = 1 << 48
TABLE_BLOCKS_MAX = 1 << 20
INT32_MAX = (1 << 31) - 1  # tokens and slots, as in the queue message
SOURCES_MAX = 64
STEP_CHUNKS_MAX = 1 << 16
OPEN_STEPS_MAX = 1024
FINISHED_MAX = 1 << 16
TIMEOUT_SECONDS_MAX = 1e9
KEY_BYTES_MAX = 1024
KEYS_MAX = 1 << 18  # in one call
KEY_DIGEST_BYTES = 16
POOL_ENTRIES_MAX = 1 << 21
RING_BYTES_MIN, RING_BYTES_MAX = 64 << 10, 4 << 30
DEFERRED_CALLS_MAX = 1 << 18  # of one rank, waiting for its device
READBACK_BYTES_MAX = 64 << 20  # pinned by one rank, for block tables that lie on a device
TRACE_SECONDS_MAX = 600

ENGINE_CONNECTIONS_MAX = 1024
PEERS_MAX = 4096  # in each direction
GREETINGS_MAX = 1024  # on each socket, connections that have not yet said what they are
LANES_MAX = 16
WANTS_PER_PEER_MAX = 1 << 17
KEPT_OUTCOMES_MAX = 1 << 16
DP_LABELS_MAX = 64  # values of the metrics' `dp` label, besides "other"
CACHED_PARTY_BYTES_MAX = 64 << 20
PAIRS_KEPT = 1 << 14  # of parties, with what follows from them

CLIENT_MESSAGE_BYTES_MAX = 16 << 20
PEER_MESSAGE_BYTES_MAX = 64 << 10
PARTY_BYTES_MAX = 56 << 10
UNCONFIRMED_MESSAGES_MAX = 1 << 19  # on one link
GAPS_PER_MESSAGE_MAX = 1024
UNSENT_BYTES_MAX = 64 << 20
