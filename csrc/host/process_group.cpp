#include "process_group.h"

namespace rankgroups {

GroupPtr assemble(const StorePtr& store, const std::string& name, const std::string& description,
                  const Served& served, const std::map<std::string, BackendPtr>& backends,
                  std::optional<at::Device> device, bool connect) {
  const auto& [_, default_type, default_library] = served.bindings.at(served.bindings.size() - 1);
  const auto& default_backend = backends.at(default_library);
  auto group = c10::make_intrusive<c10d::ProcessGroup>(store, default_backend->getRank(),
                                                       default_backend->getSize());
  group->setDefaultBackend(default_type);
  // Before the backends: they take their device from the group as they are set.
  group->setBoundDeviceId(device);
  for (const auto& [kind, type, library] : served.bindings) {
    group->setBackend(kind.type(), type, backends.at(library));
  }
  group->setGroupName(name);
  group->setGroupDesc(description);
  if (device && connect) {
    group->getBackend(device->type())->eagerConnectSingleDevice(*device);
  }
  return group;
}

void bind_unconnected(const GroupPtr& group, at::Device device) {
  group->setBoundDeviceId(device);
  for (const auto& kind : group->getDeviceTypes()) {
    group->getBackend(kind.type())->Backend::setBoundDeviceId(device);
  }
}

}  // namespace rankgroups
