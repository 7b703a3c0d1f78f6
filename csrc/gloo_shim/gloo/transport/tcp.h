// The part of gloo's TCP transport that on-demand groups call. torch exports these functions but
// ships no header for them; if one changes, the module fails to load.
#pragma once

#include <gloo/context.h>
#include <sys/socket.h>

#include <exception>
#include <functional>

namespace gloo::transport::tcp {

class Error;

class Socket {
 public:
  explicit Socket(int descriptor);

 private:
  // More than the real class takes.
  [[maybe_unused]] int words_[64];
};

class Address {
 public:
  Address(sockaddr_storage socket_address, ssize_t sequence_number);

 private:
  // More than the real class takes. It owns nothing.
  [[maybe_unused]] alignas(16) char storage_[512];
};

// Each of the following has its namesake in gloo::transport as its first base.

class Device {
 public:
  using Callback = std::function<void(std::shared_ptr<Socket>, const Error&)>;

  // Of the callbacks given for one sequence number, only the first is kept.
  void connectAsListener(const Address& local, std::chrono::milliseconds timeout, Callback);
  void connectAsInitiator(const Address& remote, int rank, int size,
                          std::chrono::milliseconds timeout, Callback);
};

class Pair {
 public:
  void connectCallback(std::shared_ptr<Socket> socket, const Error& error);
  void throwIfException();
  std::exception_ptr signalExceptionExternal(const std::string& message);
};

class UnboundBuffer {
 public:
  void send(int rank, uint64_t slot, size_t offset, size_t bytes);
  void recv(int rank, uint64_t slot, size_t offset, size_t bytes);
  void signalException(std::exception_ptr exception);
};

}  // namespace gloo::transport::tcp
