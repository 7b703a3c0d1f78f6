#include "gloo/handshakes.h"

#include <unistd.h>

#include "gloo/listener.h"
#include "gloo/own_sockets.h"

namespace rankgroups {
namespace {

// The peer may come as well as the answer in its name. The callback runs on the device's thread.
void turn_away(tcp::Device& device, sockaddr_storage listener, ssize_t number) {
  device.connectAsListener({listener, number}, kForever,
                           [=, &device](SocketPtr socket, const tcp::Error&) {
                             if (socket) {
                               close_socket(*socket);
                             }
                             turn_away(device, listener, number);
                           });
}

}  // namespace

void answer_for_peers(const Bytes& own) {
  const auto numbers = sequence_numbers_in(own);
  if (free_descriptors(numbers.size() + 1) <= numbers.size()) {
    return;
  }
  for (const ssize_t number : numbers) {
    const auto listener = listener_in(own);
    const int caller = socket(listener.ss_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (connect(caller, reinterpret_cast<const sockaddr*>(&listener), sizeof listener) == 0) {
      send(caller, &number, sizeof number, MSG_NOSIGNAL);
    }
    close(caller);
  }
}

void turn_peers_away(tcp::Device& device, const Bytes& own) {
  for (const ssize_t number : sequence_numbers_in(own)) {
    turn_away(device, listener_in(own), number);
  }
}

}  // namespace rankgroups
