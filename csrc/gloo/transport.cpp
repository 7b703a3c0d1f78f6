#include "gloo/transport.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <cstring>
#include <thread>

#include "gloo/own_sockets.h"

namespace rankgroups {
namespace {

// gloo exports no accessor, so the place is found in a socket made for the purpose.
size_t descriptor_index() {
  static const size_t index = [] {
    constexpr int kMarker = -20261;
    alignas(std::max_align_t) static char storage[sizeof(tcp::Socket)];
    const auto* words = reinterpret_cast<const int*>(new (storage) tcp::Socket(kMarker));
    const auto* end = words + sizeof storage / sizeof(int);
    TORCH_CHECK(std::count(words, end, kMarker) == 1,
                "this gloo's sockets have an unknown form; pass connect=\"eager\"");
    return std::find(words, end, kMarker) - words;
  }();
  return index;
}

}  // namespace

tcp::Device& device_of(gloo::Context& context) {
  return *reinterpret_cast<tcp::Device*>(context.getDevice().get());
}

int claim_listener(tcp::Device& device) {
  std::vector<char> bytes;
  try {
    bytes = device.nextAddress().bytes();
  } catch (const std::exception&) {
    // Under GLOO_ENABLE_RANK_AS_SEQUENCE_NUMBER.
    bytes = device.nextAddress(0).bytes();
  }
  sockaddr_storage address{};
  std::memcpy(&address, bytes.data(), std::min(bytes.size(), sizeof address));
  const auto listener = mark_listener_at(address);
  TORCH_CHECK(listener, "this gloo's listener cannot be found; pass connect=\"eager\"");
  return *listener;
}

void require_known_transport() { descriptor_index(); }

int descriptor_of(const tcp::Socket& socket) {
  return reinterpret_cast<const int*>(&socket)[descriptor_index()];
}

void close_socket(tcp::Socket& socket) {
  close(std::exchange(reinterpret_cast<int*>(&socket)[descriptor_index()], -1));
}

std::optional<std::string> failure_of(gloo::Context& context, tcp::Pair& pair) {
  constexpr auto kUnusedSlot = std::numeric_limits<uint64_t>::max();
  const auto buffer = context.createUnboundBuffer(nullptr, 0);
  try {
    pair.tryRecv(buffer.get(), kUnusedSlot, 0, 0);
  } catch (const std::runtime_error& failure) {
    return failure.what();
  } catch (const std::exception&) {
    // gloo's assertion that a sound pair has not been told to connect.
  }
  return std::nullopt;
}

KeptAwake::KeptAwake(tcp::Device& device) : device_(device), ready_(eventfd(1, EFD_CLOEXEC)) {
  if (ready_ >= 0) {
    device_.registerDescriptor(ready_, EPOLLIN, this);
  }
}

KeptAwake::~KeptAwake() {
  if (ready_ >= 0) {
    device_.unregisterDescriptor(ready_, this);
    close(ready_);
  }
}

void KeptAwake::handleEvents(tcp::Loop&, int) { std::this_thread::yield(); }

}  // namespace rankgroups
