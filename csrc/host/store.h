// Connections to a TCPStore that make no reverse DNS query.
#pragma once

#include "torch_compat.h"

namespace rankgroups {

// `host` is a numeric address. A server takes over `listen_fd`; without one it shares the server
// that this process already runs on that port. A `counted` client tells the server that it has
// come, as one of torch's rendezvous would.
StorePtr open_store(const std::string& host, uint16_t port, bool serve,
                    std::optional<int> listen_fd, Millis timeout, bool use_libuv, bool counted);

}  // namespace rankgroups
