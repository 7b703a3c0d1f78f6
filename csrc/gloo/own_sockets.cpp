#include "gloo/own_sockets.h"

#include <dirent.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstring>

namespace rankgroups {
namespace {

constexpr timeval kMark{std::chrono::duration_cast<std::chrono::seconds>(kForever).count(), 0};

bool is_ours(int descriptor) {
  timeval timeout{};
  socklen_t length = sizeof timeout;
  return getsockopt(descriptor, SOL_SOCKET, SO_RCVTIMEO, &timeout, &length) == 0 &&
         timeout.tv_sec == kMark.tv_sec;
}

bool listens_at(int descriptor, const sockaddr_storage& wanted) {
  sockaddr_storage address{};
  int listens = 0;
  socklen_t length = sizeof address, flag_length = sizeof listens;
  return getsockname(descriptor, reinterpret_cast<sockaddr*>(&address), &length) == 0 &&
         std::memcmp(&address, &wanted, length) == 0 &&
         getsockopt(descriptor, SOL_SOCKET, SO_ACCEPTCONN, &listens, &flag_length) == 0 && listens;
}

// The descriptors stay taken, since their owners may yet close them.
void replace_ours() {
  DIR* open_ones = opendir("/proc/self/fd");
  const int nowhere = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  while (const auto* entry = open_ones ? readdir(open_ones) : nullptr) {
    if (const int descriptor = std::atoi(entry->d_name); is_ours(descriptor)) {
      dup3(nowhere, descriptor, O_CLOEXEC);
    }
  }
  close(nowhere);
  if (open_ones) {
    closedir(open_ones);
  }
}

}  // namespace

void mark_as_ours(int socket) { setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &kMark, sizeof kMark); }

std::optional<int> mark_listener_at(const sockaddr_storage& address) {
  // Most groups share one listener.
  static std::atomic<int> latest = -1;
  int descriptor = latest;
  for (int next = 0, limit = getdtablesize(); !listens_at(descriptor, address); ++next) {
    if (next == limit) {
      return std::nullopt;
    }
    descriptor = next;
  }
  latest = descriptor;
  mark_as_ours(descriptor);
  return descriptor;
}

void close_ours_in_children() { pthread_atfork(nullptr, nullptr, replace_ours); }

size_t free_descriptors(size_t enough) {
  size_t free = 0;
  for (int descriptor = getdtablesize() - 1; descriptor >= 0 && free < enough; --descriptor) {
    free += fcntl(descriptor, F_GETFD) < 0;
  }
  return free;
}

void require_free_descriptors(size_t count) {
  const size_t free = free_descriptors(count), limit = getdtablesize();
  TORCH_CHECK(free == count, "Too many open files: the call needs ", count, " descriptors, and ",
              free, " of this process's ", limit, " are free; raise `ulimit -n`");
}

}  // namespace rankgroups
