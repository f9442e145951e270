// What plain C reaches on the paged workload, between two processes. Prints one line of JSON.
//
//   limits iov|bounce BLOCK_BYTES CHUNK_BYTES TOTAL_BYTES REPEATS
//       One TCP stream on loopback, with ISA-L's CRC32C on both sides. `iov` sends from and
//       receives into the blocks; `bounce` gathers and scatters through a buffer. One call moves
//       one chunk.
//   limits msgsnd MESSAGE_BYTES REPEATS
//       The sender's cost of a message that wakes a sleeping reader, one every millisecond.
//   limits futex REPEATS
//       From just before a futex wake, one every millisecond, until the sleeping process runs.
//   limits memcpy|stream BLOCK_BYTES TOTAL_BYTES REPEATS
//       One thread copies every block from one shuffled table to another. `stream` does it with
//       non-temporal stores: AVX2's, or Arm's pairs.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <isa-l/crc.h>
#include <linux/futex.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/msg.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>
#ifdef __AVX2__
#include <immintrin.h>
#endif

#define REQUIRE(condition) \
  do {                     \
    if (!(condition)) {    \
      perror(#condition);  \
      exit(1);             \
    }                      \
  } while (0)

enum { PLANES = 64, IOV_COUNT_MAX = 1024, HUGE_PAGE = 2 << 20 };

struct workload {
  int bounce;
  size_t block_bytes, chunk_blocks, blocks;  // blocks: of all planes together
};

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

static int ascending(const void* a, const void* b) {
  const double x = *(const double*)a, y = *(const double*)b;
  return (x > y) - (x < y);
}

static double median(double* values, size_t count) {
  qsort(values, count, sizeof *values, ascending);
  return values[count / 2];
}

static uint64_t pattern(size_t offset) { return (offset / 8 + 1) * 0x9E3779B97F4A7C15ull; }

// The offset of every block, plane after plane, each plane in the order of one shuffled table.
static size_t* shuffled_offsets(const struct workload* work, long seed) {
  const size_t per_plane = work->blocks / PLANES;
  size_t* offsets = malloc(work->blocks * sizeof *offsets);
  srand48(seed);
  for (size_t i = 0; i < per_plane; i++) {
    const size_t j = lrand48() % (i + 1);
    if (j != i) offsets[i] = offsets[j];
    offsets[j] = i * work->block_bytes;
  }
  for (size_t i = per_plane; i < work->blocks; i++) {
    offsets[i] = offsets[i - per_plane] + per_plane * work->block_bytes;
  }
  return offsets;
}

static char* new_pool(size_t bytes) {
  char* pool = aligned_alloc(HUGE_PAGE, bytes);
  REQUIRE(pool);
  madvise(pool, bytes, MADV_HUGEPAGE);
  return memset(pool, 0, bytes);
}

static void move_all(int sock, int sending, const struct iovec* whole, size_t count) {
  struct iovec rest[IOV_COUNT_MAX];
  struct msghdr message = {.msg_iov = memcpy(rest, whole, count * sizeof *rest),
                           .msg_iovlen = count};
  while (message.msg_iovlen) {
    ssize_t done = sending ? sendmsg(sock, &message, 0) : recvmsg(sock, &message, MSG_WAITALL);
    REQUIRE(done > 0);
    while (message.msg_iovlen && (size_t)done >= message.msg_iov->iov_len) {
      done -= message.msg_iov++->iov_len;
      message.msg_iovlen--;
    }
    if (done) {
      message.msg_iov->iov_base = (char*)message.msg_iov->iov_base + done;
      message.msg_iov->iov_len -= done;
    }
  }
}

// Moves every block once and returns their checksum.
static uint32_t move_pool(const struct workload* work, int sock, int sending, char* pool,
                          const size_t* offsets, char* buffer) {
  const size_t size = work->block_bytes;
  uint32_t crc = 0;
  for (size_t first = 0; first < work->blocks; first += work->chunk_blocks) {
    const size_t* at = offsets + first;
    struct iovec parts[IOV_COUNT_MAX] = {{buffer, work->chunk_blocks * size}};
    const size_t count = work->bounce ? 1 : work->chunk_blocks;
    for (size_t i = 0; i < work->chunk_blocks; i++) {
      if (!work->bounce) parts[i] = (struct iovec){pool + at[i], size};
      if (work->bounce && sending) memcpy(buffer + i * size, pool + at[i], size);
    }
    move_all(sock, sending, parts, count);
    for (size_t i = 0; work->bounce && !sending && i < work->chunk_blocks; i++) {
      memcpy(pool + at[i], buffer + i * size, size);
    }
    for (size_t i = 0; i < count; i++) crc = crc32_iscsi(parts[i].iov_base, parts[i].iov_len, crc);
  }
  return crc;
}

static int holds_the_pattern(const struct workload* work, const char* pool, const size_t* sources,
                             const size_t* targets) {
  for (size_t i = 0; i < work->blocks; i++) {
    for (size_t at = 0; at < work->block_bytes; at += 8) {
      if (*(const uint64_t*)(pool + targets[i] + at) != pattern(sources[i] + at)) return 0;
    }
  }
  return 1;
}

static int measure_tcp(struct workload work, int repeats) {
  REQUIRE(work.chunk_blocks <= IOV_COUNT_MAX && work.blocks % work.chunk_blocks == 0);
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
  const int listener = socket(AF_INET, SOCK_STREAM, 0);
  REQUIRE(!bind(listener, (void*)&address, sizeof address) && !listen(listener, 1));
  REQUIRE(!getsockname(listener, (void*)&address, &(socklen_t){sizeof address}));
  const pid_t receiver = fork();
  REQUIRE(receiver >= 0);
  const int sending = receiver != 0;
  if (!sending) prctl(PR_SET_PDEATHSIG, SIGKILL);
  const int sock = sending ? socket(AF_INET, SOCK_STREAM, 0) : accept(listener, NULL, NULL);
  if (sending) REQUIRE(!connect(sock, (void*)&address, sizeof address));
  REQUIRE(!setsockopt(sock, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)));

  const size_t bytes = work.blocks * work.block_bytes;
  const size_t *sources = shuffled_offsets(&work, 1), *targets = shuffled_offsets(&work, 2);
  char *pool = new_pool(bytes), *buffer = new_pool(HUGE_PAGE);
  for (size_t at = 0; sending && at < bytes; at += 8) *(uint64_t*)(pool + at) = pattern(at);
  double seconds[repeats];
  for (int run = -1; run < repeats; run++) {  // run -1 warms up
    const double began = now();
    uint32_t theirs,
        mine = move_pool(&work, sock, sending, pool, sending ? sources : targets, buffer);
    if (sending) {
      REQUIRE(recv(sock, &theirs, 4, MSG_WAITALL) == 4 && theirs == mine);
    } else {
      if (run < 0) memset(pool, 0, bytes);
      REQUIRE(send(sock, &mine, 4, 0) == 4);
    }
    if (run >= 0) seconds[run] = now() - began;
  }
  if (!sending) return !holds_the_pattern(&work, pool, sources, targets);
  int status;
  REQUIRE(waitpid(receiver, &status, 0) == receiver && status == 0);
  printf("{\"gb_per_second\": %f}\n", bytes / 1e9 / median(seconds, repeats));
  return 0;
}

static int measure_msgsnd(size_t bytes, int repeats) {
  static struct {
    long type;
    char payload[8192];
  } message = {.type = 1};
  const int queue = msgget(IPC_PRIVATE, 0600);
  REQUIRE(queue >= 0 && bytes <= sizeof message.payload);
  if (fork() == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    while (msgrcv(queue, &message, sizeof message.payload, 0, 0) >= 0) continue;
    return 0;
  }
  double seconds[repeats];
  for (int i = 0; i < repeats; i++) {
    usleep(1000);
    const double began = now();
    REQUIRE(!msgsnd(queue, &message, bytes, 0));
    seconds[i] = now() - began;
  }
  REQUIRE(!msgctl(queue, IPC_RMID, NULL) && wait(NULL) > 0);
  printf("{\"median_us\": %f}\n", median(seconds, repeats) * 1e6);
  return 0;
}

static int measure_futex(int repeats) {
  struct {
    atomic_int wakes, seen;
    double at;
  }* shared = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  REQUIRE(shared != MAP_FAILED);
  if (fork() == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    for (int i = 0; i < repeats; i++) {
      do usleep(1000);
      while (shared->seen < i);
      shared->at = now();
      shared->wakes++;
      syscall(SYS_futex, &shared->wakes, FUTEX_WAKE, 1, NULL, NULL, 0);
    }
    return 0;
  }
  double seconds[repeats];
  for (int i = 0; i < repeats; i++) {
    while (shared->wakes == i) syscall(SYS_futex, &shared->wakes, FUTEX_WAIT, i, NULL, NULL, 0);
    seconds[i] = now() - shared->at;
    shared->seen++;
  }
  REQUIRE(wait(NULL) > 0);
  printf("{\"median_us\": %f}\n", median(seconds, repeats) * 1e6);
  return 0;
}

// Takes whole, aligned cache lines.
static void* stream(void* to, const void* from, size_t bytes) {
#if defined(__AVX2__)
  for (size_t i = 0; i < bytes / 32; i++)
    _mm256_stream_si256((__m256i*)to + i, _mm256_load_si256((const __m256i*)from + i));
#elif defined(__aarch64__)
  for (size_t at = 0; at < bytes; at += 32)
    asm volatile("ldp q0, q1, [%1]\n\tstnp q0, q1, [%0]" ::"r"(to + at), "r"(from + at)
                 : "v0", "v1", "memory");
#else
  fputs("`stream` needs AVX2 or Arm\n", stderr);
  exit(2);
#endif
  return to;
}

static int measure_copy(void* copy(void*, const void*, size_t), size_t block_bytes, size_t bytes,
                        int repeats) {
  const struct workload work = {.block_bytes = block_bytes, .blocks = bytes / block_bytes};
  const size_t *sources = shuffled_offsets(&work, 1), *targets = shuffled_offsets(&work, 2);
  char *from = new_pool(bytes), *to = new_pool(bytes);
  for (size_t at = 0; at < bytes; at += 8) *(uint64_t*)(from + at) = pattern(at);
  double seconds[repeats];
  for (int run = -1; run < repeats; run++) {
    const double began = now();
    for (size_t i = 0; i < work.blocks; i++) copy(to + targets[i], from + sources[i], block_bytes);
    if (run >= 0) seconds[run] = now() - began;
  }
  REQUIRE(holds_the_pattern(&work, to, sources, targets));
  printf("{\"gb_per_second\": %f}\n", bytes / 1e9 / median(seconds, repeats));
  return 0;
}

int main(int argc, char** argv) {
  if (argc == 4 && !strcmp(argv[1], "msgsnd")) return measure_msgsnd(atol(argv[2]), atoi(argv[3]));
  if (argc == 3 && !strcmp(argv[1], "futex")) return measure_futex(atoi(argv[2]));
  if (argc == 5 && (!strcmp(argv[1], "memcpy") || !strcmp(argv[1], "stream"))) {
    return measure_copy(strcmp(argv[1], "memcpy") ? stream : memcpy, atol(argv[2]), atol(argv[3]),
                        atoi(argv[4]));
  }
  if (argc != 6) {
    fputs("usage: see the top of limits.c\n", stderr);
    return 2;
  }
  const size_t block = atol(argv[2]);
  const struct workload work = {!strcmp(argv[1], "bounce"), block, atol(argv[3]) / block,
                                atol(argv[4]) / block};
  return measure_tcp(work, atoi(argv[5]));
}
