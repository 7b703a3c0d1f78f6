#include "gloo/listener.h"

#include <netinet/in.h>
#include <poll.h>
#include <unistd.h>

#include <cstring>
#include <random>

#include "gloo/own_sockets.h"

namespace rankgroups {
namespace {

// The value is a host name and then an address, each after its length.
std::optional<size_t> find_address(const Bytes& published) {
  constexpr size_t kFixed = 2 * sizeof(size_t) + sizeof(sockaddr_storage) + sizeof(ssize_t);
  size_t name_length = 0;
  std::memcpy(&name_length, published.data(), std::min(sizeof name_length, published.size()));
  if (published.size() < kFixed || name_length > published.size() - kFixed) {
    return std::nullopt;
  }
  return 2 * sizeof(size_t) + name_length;
}

size_t address_offset(const Bytes& published) {
  const auto offset = find_address(published);
  TORCH_CHECK(offset, "this gloo publishes addresses in an unknown form; pass connect=\"eager\"");
  return *offset;
}

size_t nonce_offset(const Bytes& published) {
  return address_offset(published) + sizeof(sockaddr_storage);
}

}  // namespace

sockaddr_storage listener_in(const Bytes& published) {
  sockaddr_storage address;
  std::memcpy(&address, published.data() + address_offset(published), sizeof address);
  return address;
}

std::vector<ssize_t> sequence_numbers_in(const Bytes& published) {
  if (!find_address(published)) {
    return {};
  }
  const size_t start = nonce_offset(published) + sizeof(ssize_t);
  std::vector<ssize_t> numbers((published.size() - start) / sizeof(ssize_t));
  std::copy_n(published.data() + start, numbers.size() * sizeof(ssize_t),
              reinterpret_cast<uint8_t*>(numbers.data()));
  return numbers;
}

Bytes claim(Bytes own) {
  const auto offset = find_address(own);
  if (!offset) {
    return own;
  }
  // A socket address and a sequence number, in the TCP transports.
  size_t length = 0;
  std::memcpy(&length, own.data() + *offset - sizeof length, sizeof length);
  const auto family = listener_in(own).ss_family;
  if (length == sizeof(sockaddr_storage) + sizeof(ssize_t) &&
      (family == AF_INET || family == AF_INET6)) {
    const auto used = family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
    std::memset(own.data() + *offset + used, 0, sizeof(sockaddr_storage) - used);
    mark_listener_at(listener_in(own));
  }
  return own;
}

// It takes the place of the address's sequence number, which gloo does not read.
Bytes with_nonce(Bytes own) {
  const ssize_t nonce = static_cast<ssize_t>(std::random_device()() >> 1) << 32;
  std::memcpy(own.data() + nonce_offset(own), &nonce, sizeof nonce);
  return own;
}

ssize_t nonce_in(const Bytes& published) {
  ssize_t nonce;
  std::memcpy(&nonce, published.data() + nonce_offset(published), sizeof nonce);
  return nonce;
}

Bytes never_dialled(Bytes own) {
  auto* address = own.data() + address_offset(own);
  if (listener_in(own).ss_family == AF_INET) {
    std::memset(address + offsetof(sockaddr_in, sin_addr), 0xff, sizeof(in_addr));
  } else {
    std::memset(address + offsetof(sockaddr_in6, sin6_addr), 0xff, sizeof(in6_addr));
  }
  return own;
}

bool has_hung_up(int socket) {
  pollfd events{socket, POLLRDHUP, 0};
  return poll(&events, 1, 0) > 0 && (events.revents & POLLRDHUP);
}

Probe::Probe(const sockaddr_storage& listener)
    : socket_(socket(listener.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)) {
  mark_as_ours(socket_);
  const auto* address = reinterpret_cast<const sockaddr*>(&listener);
  is_refused_ = connect(socket_, address, sizeof listener) != 0 && errno == ECONNREFUSED;
}

Probe::~Probe() { close(socket_); }

bool Probe::finds_it_gone() {
  char byte;
  const auto received = recv(socket_, &byte, 1, 0);
  const int error = received < 0 ? errno : 0;
  // After any error the socket reads as closed.
  is_unreachable_ |= error == EHOSTUNREACH || error == ENETUNREACH || error == ETIMEDOUT;
  return is_refused_ || (received == 0 && !is_unreachable_) || error == ECONNREFUSED ||
         error == ECONNRESET;
}

}  // namespace rankgroups
