// What a group holds in place of a backend that it has given up, or has yet to get.
#pragma once

#include "torch_compat.h"

namespace rankgroups {

// torch crashes on a group without backends. Its own errors quote this one's name.
class Placeholder : public c10d::Backend {
 public:
  // Only a group that may get its backend at an operation `coalesces`. In any other, torch would
  // remember the batch in which that operation is refused.
  Placeholder(int rank, int size, Millis timeout, bool coalesces)
      : Backend(rank, size),
        options_(c10::make_intrusive<Options>(getBackendName(), timeout)),
        coalesces_(coalesces) {}

  const std::string getBackendName() const override { return "suspended"; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }
  void setTimeout(Millis timeout) override { options_->timeout = timeout; }
  uint64_t getSequenceNumberForGroup() override { return 0; }
  bool supportsCoalescing() const override { return coalesces_; }
  // So that a split gets as far as the group's own error.
  bool supportsSplitting() const override { return true; }
#ifdef RANKGROUPS_HAS_POST_HOOKS
  // The group keeps them for its next backend. torch 2.14 lacks the first method.
  virtual bool supportsAbortHooks() const { return true; }
  void registerAbortHook(int64_t, c10d::AbortHook) override {}
  void unregisterAbortHook(int64_t) override {}
#endif

 private:
  const c10::intrusive_ptr<Options> options_;
  const bool coalesces_;
};

// Passes on what the program may have changed in a backend.
template <class Backend>
void copy_settings(Backend& from, Backend& to) {
  if (const auto timeout = from.getBackendOptions()->timeout;
      timeout != to.getBackendOptions()->timeout) {
    to.setTimeout(timeout);
  }
  if constexpr (requires { from.getUsePgForSymmMemRendezvous(); }) {
    if (from.getUsePgForSymmMemRendezvous()) {
      to.setUsePgForSymmMemRendezvous(true);
    }
  }
}

}  // namespace rankgroups
