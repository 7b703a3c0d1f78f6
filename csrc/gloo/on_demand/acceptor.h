// Accepts an on-demand group's connections in place of gloo's listener, which aborts the process
// when it has no descriptor, and never closes a connection that says nothing.
#pragma once

#include <list>

#include "gloo/transport.h"

namespace rankgroups {

// It runs on the device's I/O thread, which must end before it does.
class Acceptor : tcp::Handler {
 public:
  struct Callbacks {
    std::function<bool()> is_open;
    // A dialler begins with a number. A probe says nothing.
    std::function<void(ssize_t number, SocketPtr)> on_call;
    // It is called over and over, until `stop`.
    std::function<void(const std::string&)> on_error;
  };

  Acceptor(tcp::Device& device, Callbacks callbacks);
  Acceptor(const Acceptor&) = delete;

  // Refuses further connections, and hangs up on those that have said nothing. It waits for the
  // I/O thread, and is for one other thread at a time.
  void stop();

 private:
  struct Caller : tcp::Handler {
    Caller(Acceptor& owner, int descriptor)
        : owner(owner), socket(std::make_shared<tcp::Socket>(descriptor)) {}
    void handleEvents(tcp::Loop&, int) override;

    Acceptor& owner;
    const SocketPtr socket;
    std::list<Caller>::iterator place;
  };

  void handleEvents(tcp::Loop&, int) override;

  tcp::Device& device_;
  const int listener_;
  const Callbacks callbacks_;
  bool has_stopped_ = false;
  std::mutex mutex_;
  std::list<Caller> callers_;
};

}  // namespace rankgroups
