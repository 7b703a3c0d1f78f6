#include "process_group.h"

namespace rankgroups {

GroupPtr assemble(const StorePtr& store, const std::string& name, const std::string& description,
                  const std::vector<Binding>& bindings, std::optional<at::Device> device,
                  bool connect) {
  const auto& [_, default_type, default_backend] = bindings.at(bindings.size() - 1);
  auto group = c10::make_intrusive<c10d::ProcessGroup>(store, default_backend->getRank(),
                                                       default_backend->getSize());
  group->setDefaultBackend(default_type);
  // Before the backends: they take their device from the group as they are set.
  group->setBoundDeviceId(device);
  for (const auto& [served, type, backend] : bindings) {
    group->setBackend(served.type(), type, backend);
  }
  group->setGroupName(name);
  group->setGroupDesc(description);
  if (device && connect) {
    group->getBackend(device->type())->eagerConnectSingleDevice(*device);
  }
  return group;
}

}  // namespace rankgroups
