// The part of gloo's TCP transport that we call. torch exports these functions but
// ships no header for them; if one changes, the module fails to load.
#pragma once

#include <gloo/context.h>
#include <sys/socket.h>

#include <exception>
#include <functional>

namespace gloo::transport::tcp {

class Error {
 public:
  static const Error kSuccess;
};

class Loop;

// What the I/O thread calls when a descriptor is ready.
class Handler {
 public:
  virtual ~Handler() = default;
  virtual void handleEvents(Loop& loop, int events) = 0;
};

class Socket {
 public:
  explicit Socket(int descriptor);
  Socket(const Socket&) = delete;
  ~Socket();

 private:
  // More than the real class takes.
  [[maybe_unused]] int words_[64];
};

class Address {
 public:
  Address(sockaddr_storage socket_address, ssize_t sequence_number);
  // They begin with the socket address.
  std::vector<char> bytes() const;

 private:
  // More than the real class takes. It owns nothing.
  [[maybe_unused]] alignas(16) char storage_[512];
};

// Each of the following has its namesake in gloo::transport as its first base.

class Device {
 public:
  using Callback = std::function<void(std::shared_ptr<Socket>, const Error&)>;

  // The listener's, with a sequence number.
  Address nextAddress();
  Address nextAddress(int sequence_number);
  void connectAsInitiator(const Address& remote, int rank, int size,
                          std::chrono::milliseconds timeout, Callback);
  void connectAsListener(const Address& local, std::chrono::milliseconds timeout, Callback);

  // Replaces any handler that the descriptor has.
  void registerDescriptor(int descriptor, int events, Handler* handler);
  // On any other thread than the I/O thread, it waits for that to end its round.
  void unregisterDescriptor(int descriptor, Handler* handler);
  // Returns once the I/O thread has found nothing to do, and has ended.
  void shutdown();
};

// Whoever closes a connected pair holds its lock while waiting for the I/O thread, which must
// therefore never wait for that lock.
class Pair {
 public:
  void connectCallback(std::shared_ptr<Socket> socket, const Error& error);
  void handleEvents(Loop& loop, int events);
  bool tryRecv(transport::UnboundBuffer* buffer, uint64_t slot, size_t offset, size_t bytes);
  std::exception_ptr signalExceptionExternal(const std::string& message);
  void close();
};

class UnboundBuffer {
 public:
  void send(int rank, uint64_t slot, size_t offset, size_t bytes);
  void recv(int rank, uint64_t slot, size_t offset, size_t bytes);
  void signalException(std::exception_ptr exception);
};

}  // namespace gloo::transport::tcp
