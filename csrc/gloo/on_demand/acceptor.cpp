#include "gloo/on_demand/acceptor.h"

#include <sys/epoll.h>
#include <unistd.h>

#include <system_error>
#include <thread>

namespace rankgroups {

Acceptor::Acceptor(tcp::Device& device, Callbacks callbacks)
    : device_(device), listener_(claim_listener(device)), callbacks_(std::move(callbacks)) {
  device_.registerDescriptor(listener_, EPOLLIN, this);
}

void Acceptor::stop() {
  if (!std::exchange(has_stopped_, true)) {
    device_.unregisterDescriptor(listener_, this);
    shutdown(listener_, SHUT_RDWR);
  }
  std::lock_guard lock(mutex_);
  for (const auto& caller : callers_) {
    shutdown(descriptor_of(*caller.socket), SHUT_RDWR);
  }
}

void Acceptor::handleEvents(tcp::Loop&, int) {
  const int accepted = accept4(listener_, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
  const int error = errno;
  if (accepted >= 0 && !callbacks_.is_open()) {
    close(accepted);
  } else if (accepted >= 0) {
    std::lock_guard lock(mutex_);
    const auto caller = callers_.emplace(callers_.end(), *this, accepted);
    caller->place = caller;
    device_.registerDescriptor(accepted, EPOLLIN, &*caller);
  } else if (error == EMFILE || error == ENFILE || error == ENOBUFS || error == ENOMEM) {
    callbacks_.on_error(std::generic_category().message(error));
    std::this_thread::yield();
  }
}

void Acceptor::Caller::handleEvents(tcp::Loop&, int) {
  auto& acceptor = owner;
  const auto own = socket;
  ssize_t number = 0;
  const auto received = recv(descriptor_of(*own), &number, sizeof number, 0);
  acceptor.device_.unregisterDescriptor(descriptor_of(*own), this);
  {
    std::lock_guard lock(acceptor.mutex_);
    acceptor.callers_.erase(place);
  }
  if (received == sizeof number) {
    acceptor.callbacks_.on_call(number, own);
  }
}

}  // namespace rankgroups
