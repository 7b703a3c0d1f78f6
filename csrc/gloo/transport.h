// What we need of gloo's TCP transport, and gloo has no call for.
#pragma once

#include <gloo/transport/tcp.h>

#include "torch_compat.h"

namespace rankgroups {

namespace tcp = gloo::transport::tcp;

using ContextPtr = std::shared_ptr<gloo::Context>;
using SocketPtr = std::shared_ptr<tcp::Socket>;

tcp::Device& device_of(gloo::Context& context);
// Marks the device's listener as ours, and returns its descriptor.
int claim_listener(tcp::Device& device);

// Throws if this gloo's sockets are of an unknown form.
void require_known_transport();
// It is -1 once a pair has taken the socket.
int descriptor_of(const tcp::Socket& socket);
// The I/O thread may hold on to an accepted socket, so dropping one does not close it.
void close_socket(tcp::Socket& socket);

// Why a pair has failed, if it has. It takes the pair's lock, and would block on one that is
// connecting.
std::optional<std::string> failure_of(gloo::Context& context, tcp::Pair& pair);

// While it lives, the I/O thread does not sleep. Closing a pair otherwise takes 10 ms.
class KeptAwake : tcp::Handler {
 public:
  explicit KeptAwake(tcp::Device& device);
  KeptAwake(const KeptAwake&) = delete;
  ~KeptAwake() override;

 private:
  void handleEvents(tcp::Loop&, int) override;

  tcp::Device& device_;
  const int ready_;
};

}  // namespace rankgroups
