#include "gloo/handshakes.h"

#include <fcntl.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>

#include "gloo/listener.h"
#include "gloo/own_sockets.h"

namespace rankgroups {
namespace {

void answer(const sockaddr_storage& listener, ssize_t number) {
  const int caller = socket(listener.ss_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (connect(caller, reinterpret_cast<const sockaddr*>(&listener), sizeof listener) == 0) {
    send(caller, &number, sizeof number, MSG_NOSIGNAL);
  }
  close(caller);
}

bool was_accepted_by(const sockaddr_storage& listener, int descriptor) {
  sockaddr_storage address{};
  socklen_t length = sizeof address;
  return getsockname(descriptor, reinterpret_cast<sockaddr*>(&address), &length) == 0 &&
         std::memcmp(&address, &listener, length) == 0;
}

bool has_its_number_read(int descriptor) {
  tcp_info info{};
  socklen_t length = sizeof info;
  int unread = 0;
  return getsockopt(descriptor, IPPROTO_TCP, TCP_INFO, &info, &length) == 0 &&
         ioctl(descriptor, FIONREAD, &unread) == 0 &&
         info.tcpi_bytes_received >= unread + sizeof(ssize_t);
}

// An accepted socket blocks until a pair takes it.
bool belongs_to_a_pair(int descriptor) { return fcntl(descriptor, F_GETFL) & O_NONBLOCK; }

// If a peer and the answer in its name have both come, gloo has passed the second to nobody. That
// one stays open for as long as the I/O thread lists it. A connection that waits for its pair is
// held elsewhere too. A pair's own must stay listed, or closing the pair aborts the process.
void drop_spare_connections(tcp::Device& device, const sockaddr_storage& listener) {
  std::error_code unlisted;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", unlisted)) {
    const int descriptor = std::atoi(entry.path().filename().c_str());
    if (was_accepted_by(listener, descriptor) && has_its_number_read(descriptor) &&
        !belongs_to_a_pair(descriptor)) {
      try {
        device.unregisterDescriptor(descriptor, nullptr);
      } catch (const std::exception&) {
        // It was not listed.
      }
    }
  }
}

// The callback runs on the device's thread, as does all that reads a number or gives a pair its
// socket.
void turn_away(tcp::Device& device, sockaddr_storage listener, ssize_t number) {
  auto close_it = [=, &device](SocketPtr socket, const tcp::Error&) {
    if (socket) {
      close_socket(*socket);
    }
    drop_spare_connections(device, listener);
    turn_away(device, listener, number);
  };
  device.connectAsListener({listener, number}, kForever, close_it);
}

// gloo aborts the process if it cannot accept a connection.
bool can_answer(size_t count) { return free_descriptors(count + 1) > count; }

}  // namespace

void answer_for_peers(const Bytes& own) {
  if (const auto numbers = sequence_numbers_in(own); can_answer(numbers.size())) {
    for (const ssize_t number : numbers) {
      answer(listener_in(own), number);
    }
  }
}

void turn_peers_away(tcp::Device& device, const Bytes& own) {
  const auto numbers = sequence_numbers_in(own);
  for (const ssize_t number : numbers) {
    turn_away(device, listener_in(own), number);
  }
  // The group's pairs may have left nothing but spares, and then no callback would run.
  if (!numbers.empty() && can_answer(1)) {
    answer(listener_in(own), numbers.front());
  }
}

}  // namespace rankgroups
