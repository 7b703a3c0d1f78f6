#include "store/open.h"

#include <resolv.h>

#include "gloo/own_sockets.h"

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

StorePtr open_tcp(const Opening& opening) {
  c10d::TCPStoreOptions options;
  options.port = opening.port;
  options.isServer = opening.serves;
  options.multiTenant = true;
  options.useLibUV = opening.use_libuv;
  options.waitWorkers = opening.is_counted;
  if (opening.is_counted) {
    options.numWorkers = 1;
  }
  options.timeout = Millis{opening.timeout};
  if (opening.listener >= 0) {
    options.masterListenFd = opening.listener;
    mark_as_ours(opening.listener);
  }
  ResolverOff resolver_off;
  return c10::make_intrusive<c10d::TCPStore>(opening.place.text(), options);
}

}  // namespace

StorePtr open_store(const Opening& opening) {
  StorePtr store;
  if (opening.file_users > 0) {
    store = c10::make_intrusive<c10d::FileStore>(opening.place.text(), opening.file_users);
  } else {
    store = open_tcp(opening);
  }
  if (opening.prefix.size > 0) {
    store = c10::make_intrusive<c10d::PrefixStore>(opening.prefix.text(), store);
  }
  return store;
}

}  // namespace rankgroups
