#include "store.h"

#include <resolv.h>

#include "own_sockets.h"

namespace rankgroups {
namespace {

// torch looks up the name of each address that it connects to, only to label its log lines. With
// no retries, this thread's resolver fails at once without sending anything. torch then warns, and
// gives up such look-ups for the whole process.
class ResolverOff {
 public:
  ResolverOff() {
    res_init();
    _res.retry = 0;
    std::lock_guard lock(mutex_);
    if (count_++ == 0) {
      log_level_ = FLAGS_caffe2_log_level;
      FLAGS_caffe2_log_level = std::max(log_level_, kErrorsOnly);
    }
  }

  ~ResolverOff() {
    res_init();
    std::lock_guard lock(mutex_);
    if (--count_ == 0) {
      FLAGS_caffe2_log_level = log_level_;
    }
  }

 private:
  static constexpr int kErrorsOnly = 2;
  // The log level is the process's, so the first of several threads lowers it and the last
  // restores.
  static inline std::mutex mutex_;
  static inline int count_ = 0, log_level_ = 0;
};

}  // namespace

StorePtr open_store(const std::string& host, uint16_t port, bool serve,
                    std::optional<int> listen_fd, Millis timeout, bool use_libuv, bool counted) {
  c10d::TCPStoreOptions options;
  options.port = port;
  options.isServer = serve;
  options.masterListenFd = listen_fd;
  options.multiTenant = true;
  options.useLibUV = use_libuv;
  options.waitWorkers = counted;
  if (counted) {
    options.numWorkers = 1;
  }
  options.timeout = timeout;
  if (listen_fd) {
    mark_as_ours(*listen_fd);
  }
  ResolverOff resolver_off;
  return c10::make_intrusive<c10d::TCPStore>(host, options);
}

}  // namespace rankgroups
