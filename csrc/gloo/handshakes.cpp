#include "gloo/handshakes.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <filesystem>

#include "gloo/listener.h"
#include "gloo/own_sockets.h"

namespace rankgroups {
namespace {

// Empty unless it is a connected socket.
std::string end_of(int descriptor, decltype(getsockname) ask) {
  sockaddr_storage address{};
  socklen_t length = sizeof address;
  const bool has_it = ask(descriptor, reinterpret_cast<sockaddr*>(&address), &length) == 0;
  return {reinterpret_cast<const char*>(&address), has_it ? length : 0};
}

}  // namespace

void Handshakes::answer_for_peers(const Bytes& own) {
  const auto numbers = sequence_numbers_in(own);
  if (free_descriptors(numbers.size() + 1) <= numbers.size()) {
    return;
  }
  for (const ssize_t number : numbers) {
    const auto listener = listener_in(own);
    const int caller = socket(listener.ss_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (connect(caller, reinterpret_cast<const sockaddr*>(&listener), sizeof listener) == 0) {
      std::lock_guard lock(mutex_);
      answers_.insert(end_of(caller, getpeername) + end_of(caller, getsockname));
      send(caller, &number, sizeof number, MSG_NOSIGNAL);
    }
    close(caller);
  }
}

void Handshakes::turn_peers_away(tcp::Device& device, const Bytes& own) {
  for (const ssize_t number : sequence_numbers_in(own)) {
    turn_away(device, listener_in(own), number);
  }
}

// The peer may come as well as the answer in its name. The callback runs on the device's thread.
void Handshakes::turn_away(tcp::Device& device, sockaddr_storage listener, ssize_t number) {
  auto close_it = [=, &device, self = shared_from_this()](SocketPtr socket, const tcp::Error&) {
    if (socket) {
      close_socket(*socket);
    }
    self->drop_spare_answers(device);
    self->turn_away(device, listener, number);
  };
  device.connectAsListener({listener, number}, kForever, close_it);
}

// If a peer's own connection was waiting, gloo has passed the answer to nobody. It stays open for
// as long as the I/O thread lists it.
void Handshakes::drop_spare_answers(tcp::Device& device) {
  std::lock_guard lock(mutex_);
  std::error_code unlisted;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", unlisted)) {
    const int descriptor = std::atoi(entry.path().filename().c_str());
    int unread = 0;
    if (answers_.contains(end_of(descriptor, getsockname) + end_of(descriptor, getpeername)) &&
        ioctl(descriptor, FIONREAD, &unread) == 0 && unread == 0) {
      try {
        device.unregisterDescriptor(descriptor, nullptr);
      } catch (const std::exception&) {
        // It was not listed.
      }
    }
  }
}

}  // namespace rankgroups
