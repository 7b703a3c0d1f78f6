// The module for NCCL and RCCL. It links torch's GPU libraries, so it is apart from the other.
#include <c10/util/ScopeExit.h>

#include "alias.h"
#include "nccl_maker.h"
#include "size_guard.h"
#ifndef RANKGROUPS_NCCL2
#include "nccl/dumping.h"
#else
#include "nccl/own_lock.h"
#endif

namespace rankgroups {
namespace {

using Options = NcclBackend::Options;

// With `lazy_init`, torch would ignore a request to connect.
void as_if_eager(auto& options, const auto& connect) {
  if constexpr (requires { options.lazy_init; }) {
    const auto restore = c10::make_scope_exit(
        [&options, was = std::exchange(options.lazy_init, false)] { options.lazy_init = was; });
    connect();
  } else {
    connect();
  }
}

class Maker : public NcclMaker {
 public:
  Maker(c10::intrusive_ptr<Options> options, bool keeps_thread_state, bool dumps)
      : options_(std::move(options)), keeps_thread_state_(keeps_thread_state), dumps_(dumps) {}

  BackendPtr create(const StorePtr& ids, int index, int size) override {
#ifndef RANKGROUPS_NCCL2
    if (std::exchange(dumps_, false)) {
      return c10::make_intrusive<Dumping>(ids, index, size, options_);
    }
#endif
    return c10::make_intrusive<NcclBackend>(ids, index, size, options_);
  }

  void connect(const BackendPtr& backend, at::Device device) override {
    const auto options = backend->getBackendOptions();
    as_if_eager(static_cast<Options&>(*options),
                [&] { backend->eagerConnectSingleDevice(device); });
  }

  bool await_init(const BackendPtr& backend) override {
#ifndef RANKGROUPS_NCCL2
    // A non-blocking init of the older class returns before it has connected. Asking for the
    // communicator waits for that.
    static_cast<NcclBackend&>(*backend).getCommPtr();
#endif
    // torch enters its own choice in the options.
    const auto options = backend->getBackendOptions();
    return keeps_thread_state_ && static_cast<Options&>(*options).config.blocking == 0;
  }

 private:
  const c10::intrusive_ptr<Options> options_;
  const bool keeps_thread_state_;
  // Whether its first backend is to dump the flight recorder for the process.
  [[maybe_unused]] bool dumps_;
};

}  // namespace

PYBIND11_MODULE(_nccl, module) {
  // The options embed ncclConfig_t, which grows with NCCL, and a wrong nccl.h links cleanly.
  require_same_sizes<ncclConfig_t, Options, NcclBackend>();
#ifndef RANKGROUPS_NCCL2
  present_as<NcclBackend, Dumping>();
#else
  module.def("give_own_lock", &give_own_lock);
#endif
  module.def("maker", [](c10::intrusive_ptr<Options> options, bool keeps_thread_state, bool dumps) {
    auto* maker =
        new NcclMakerPtr(std::make_shared<Maker>(std::move(options), keeps_thread_state, dumps));
    return py::capsule(maker, NcclMaker::kCapsule,
                       [](void* own) { delete static_cast<NcclMakerPtr*>(own); });
  });
}

}  // namespace rankgroups
