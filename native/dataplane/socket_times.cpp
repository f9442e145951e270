#include "dataplane/socket_times.h"

#include <linux/tcp.h>  // glibc's tcp_info lacks the later fields
#include <netinet/in.h>
#include <sys/socket.h>

namespace kvxferd {

SocketTimes socket_times(int socket) {
  tcp_info info{};
  socklen_t size = sizeof info;
  getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &size);
  return {static_cast<int64_t>(info.tcpi_busy_time) * 1000,
          static_cast<int64_t>(info.tcpi_rwnd_limited) * 1000, info.tcpi_notsent_bytes,
          uint64_t{info.tcpi_unacked} * info.tcpi_snd_mss,
          (int64_t{info.tcpi_rtt} - info.tcpi_min_rtt) * 1000};
}

}  // namespace kvxferd
