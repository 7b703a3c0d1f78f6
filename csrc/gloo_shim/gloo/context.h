// torch's wheels ship ProcessGroupGloo.hpp without the gloo headers that it includes. It holds
// gloo's types by pointer alone, so these declarations are enough to compile against it.
#pragma once

#include <chrono>
#include <string>
#include <vector>

namespace gloo {

class Context {
 public:
  void setTimeout(std::chrono::milliseconds timeout);
};

namespace transport {

class Device;

class UnboundBuffer {
 public:
  virtual ~UnboundBuffer();
};

}  // namespace transport

namespace rendezvous {

// Only lets torch's adapter compile. Nothing here constructs or calls one.
class Store {
 public:
  using Keys = std::vector<std::string>;

  virtual ~Store();
  virtual std::vector<char> get(const std::string& key) = 0;
  virtual void set(const std::string& key, const std::vector<char>& value) = 0;
  virtual void wait(const Keys& keys) = 0;
  virtual void wait(const Keys& keys, const std::chrono::milliseconds& timeout) = 0;
};

}  // namespace rendezvous
}  // namespace gloo
