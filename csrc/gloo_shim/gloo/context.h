// torch's wheels ship ProcessGroupGloo.hpp without the gloo headers that it includes. It holds
// gloo's types by pointer alone, so these declarations are enough to compile against it.
#pragma once

#include <chrono>
#include <memory>
#include <string>
#include <vector>

namespace gloo {

namespace transport {

class Device;
class Pair;

class UnboundBuffer {
 public:
  virtual ~UnboundBuffer();
};

}  // namespace transport

class Context {
 public:
  void setTimeout(std::chrono::milliseconds timeout);
  std::chrono::milliseconds getTimeout() const;
  std::shared_ptr<transport::Device>& getDevice();
  std::unique_ptr<transport::Pair>& getPair(int rank);
  std::unique_ptr<transport::UnboundBuffer> createUnboundBuffer(void* data, size_t size);
};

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
