#include "host/process_group.h"

namespace rankgroups {
namespace {

BackendPtr wrapped(const GroupSpec& spec, BackendPtr backend, const StorePtr& store,
                   const char* prefix) {
  if (!backend || !spec.wrap) {
    return backend;
  }
  const StorePtr own = c10::make_intrusive<c10d::PrefixStore>(prefix, store);
  return spec.wrap->call<BackendPtr>(backend, spec.name, own, spec.timeout);
}

void bind_unconnected(const GroupPtr& group, at::Device device) {
  group->setBoundDeviceId(device);
  for (const auto& kind : group->getDeviceTypes()) {
    group->getBackend(kind.type())->Backend::setBoundDeviceId(device);
  }
}

}  // namespace

bool Served::has(BackendType type) const {
  return std::ranges::any_of(bindings, [&](const auto& each) { return each.second == type; });
}

GroupPtr assemble(const GroupSpec& spec, const StorePtr& store, BackendPtr gloo,
                  const StorePtr& ids, std::atomic<bool>& needs_its_thread) {
  const int size = static_cast<int>(spec.ranks.size());
  const bool is_lazy = spec.nccl && spec.nccl->is_lazy;
  const bool hides_device = spec.device && spec.nccl && spec.nccl->hides_device;
  const auto bare_nccl = spec.nccl ? spec.nccl->maker->create(ids, spec.index, size) : BackendPtr();
  gloo = wrapped(spec, std::move(gloo), store, "gloo/");
  const auto nccl = wrapped(spec, bare_nccl, store, "nccl/");

  auto group = c10::make_intrusive<c10d::ProcessGroup>(store, spec.index, size);
  group->setDefaultBackend(spec.served.bindings.back().second);
  // Before the backends: they take their device from the group as they are set.
  group->setBoundDeviceId(hides_device ? std::nullopt : spec.device);
  for (const auto& [kind, type] : spec.served.bindings) {
    group->setBackend(kind.type(), type, type == BackendType::NCCL ? nccl : gloo);
  }
  group->setGroupName(spec.name);
  group->setGroupDesc(spec.description);
  if (hides_device) {
    bind_unconnected(group, *spec.device);
  } else if (spec.device && !is_lazy) {
    group->getBackend(spec.device->type())->eagerConnectSingleDevice(*spec.device);
  }
  if (bare_nccl) {
    if (!is_lazy && spec.nccl->maker->await_init(bare_nccl)) {
      needs_its_thread = true;
    }
    // It was constructed with the longer one of the start-up.
    bare_nccl->setTimeout(spec.timeout);
  }
  return group;
}

}  // namespace rankgroups
