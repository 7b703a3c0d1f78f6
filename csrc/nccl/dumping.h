// With torch's older class, only a process's first backend dumps the flight recorder on a failure.
#pragma once

#include "torch_compat.h"

namespace rankgroups {

// Does that in place of a first backend that has been suspended. Its own monitor has started before
// it has the first one's number, and so it runs a second.
class Dumping : public NcclBackend {
 public:
  Dumping(const StorePtr& store, int index, int size, c10::intrusive_ptr<Options> options)
      : NcclBackend(without_signal(store), index, size, std::move(options)) {
    if (std::exchange(local_id_, 0) != 0) {
      monitor_.start();
    }
  }

  ~Dumping() override {
    monitor_.stop();
    monitor_.join();
  }

  void shutdown() override {
    NcclBackend::shutdown();
    monitor_.stop();
  }

  void abort() override {
    NcclBackend::abort();
    monitor_.stop();
  }

 private:
  // A monitor that found the signal of an earlier failure would dump, and then end the process.
  static const StorePtr& without_signal(const StorePtr& store) {
    shouldDump_ = false;
    static_cast<c10d::PrefixStore&>(*store).getUnderlyingNonPrefixStore()->deleteKey(
        c10d::kStoreDumpKey);
    return store;
  }

  HeartbeatMonitor monitor_{this};
};

}  // namespace rankgroups
