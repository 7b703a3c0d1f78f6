// Wraps backends in the ProcessGroup that torch.distributed hands around.
#pragma once

#include "torch_compat.h"

namespace rankgroups {

using GroupPtr = c10::intrusive_ptr<c10d::ProcessGroup>;
using BackendType = c10d::ProcessGroup::BackendType;

// Each kind of device that a group serves, with the type and the name of its backend's library.
// The last one's backend is the default.
struct Served {
  std::vector<std::tuple<at::Device, BackendType, std::string>> bindings;
};

// `backends` go by library. If there is a `device`, the group is bound to it. With `connect` that
// device's backend connects now, which blocks until every member does the same.
GroupPtr assemble(const StorePtr& store, const std::string& name, const std::string& description,
                  const Served& served, const std::map<std::string, BackendPtr>& backends,
                  std::optional<at::Device> device, bool connect);

// Binds a group to a GPU without telling its backends, for a class that would connect if told.
void bind_unconnected(const GroupPtr& group, at::Device device);

}  // namespace rankgroups
