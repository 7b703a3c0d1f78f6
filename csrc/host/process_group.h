// Wraps backends in the ProcessGroup that torch.distributed hands around.
#pragma once

#include "torch_compat.h"

namespace rankgroups {

using GroupPtr = c10::intrusive_ptr<c10d::ProcessGroup>;
using BackendType = c10d::ProcessGroup::BackendType;

// A backend and a kind of device that it serves.
using Binding = std::tuple<at::Device, BackendType, BackendPtr>;

// The last binding's backend is the default. If there is a `device`, the group is bound to it. With
// `connect` that device's backend connects now, which blocks until every member does the same.
GroupPtr assemble(const StorePtr& store, const std::string& name, const std::string& description,
                  const std::vector<Binding>& bindings, std::optional<at::Device> device,
                  bool connect);

}  // namespace rankgroups
