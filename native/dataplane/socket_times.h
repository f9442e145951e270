#pragma once

#include "dataplane/compression.h"

namespace kvxferd {

// All zeros for a socket that is not TCP's, and under a kernel older than 4.10.
SocketTimes socket_times(int socket);

}  // namespace kvxferd
