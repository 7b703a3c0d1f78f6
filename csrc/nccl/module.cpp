// The module for NCCL and RCCL. It links torch's GPU libraries, so it is apart from the other.
#include "no_gil.h"
#include "size_guard.h"

namespace rankgroups {
namespace {

using Options = NcclBackend::Options;

BackendPtr create(const StorePtr& store, int index, int size, c10::intrusive_ptr<Options> options) {
  return c10::make_intrusive<NcclBackend>(store, index, size, std::move(options));
}

// A non-blocking init of the older class returns before it has connected. Asking for the
// communicator waits for that.
void await_init([[maybe_unused]] NcclBackend& backend) {
#ifndef RANKGROUPS_NCCL2
  backend.getCommPtr();
#endif
}

}  // namespace

PYBIND11_MODULE(_nccl, module) {
  // The options embed ncclConfig_t, which grows with NCCL, and a wrong nccl.h links cleanly.
  require_same_sizes<ncclConfig_t, Options, NcclBackend>();
  module.attr("nccl_version") = py::make_tuple(NCCL_MAJOR, NCCL_MINOR, NCCL_PATCH);
  module.def("await_init", &await_init, NoGil());
  module.def("create", &create, NoGil());
}

}  // namespace rankgroups
