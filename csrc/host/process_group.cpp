#include "host/process_group.h"

#include "group/placeholder.h"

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

std::function<BackendPtr(int)> pair_maker(const GroupSpec& spec, const Ids& ids) {
  return [ids, maker = spec.nccl->maker, name = spec.name, description = spec.description,
          own = spec.index, device = *spec.device](int peer) {
    const auto pair = c10::str(std::min(own, peer), ":", std::max(own, peer));
    const auto backend = maker->create(ids(pair, own > peer), own > peer, 2);
    backend->setGroupUid(name + ":" + pair);
    backend->setGroupDesc(description);
    backend->Backend::setBoundDeviceId(device);
    maker->connect(backend, device);
    return backend;
  };
}

void name(Group& group, const GroupSpec& spec) {
  group.setGroupName(spec.name);
  group.setGroupDesc(spec.description);
}

void await_init(const NcclSpec& nccl, std::atomic<bool>& needs_its_thread) {
  const bool has_connected = !nccl.is_lazy || nccl.reconnects_on;
  if (has_connected && nccl.maker->await_init(nccl.communicator->parts().bare)) {
    needs_its_thread = true;
  }
}

void add_new_nccl(const c10::intrusive_ptr<Group>& group, const GroupSpec& spec, const Ids& ids,
                  std::atomic<bool>& needs_its_thread) {
  const auto& nccl = *spec.nccl;
  if (!nccl.is_lazy) {
    nccl.communicator->init_begins(true, spec.device);
  }
  const int size = static_cast<int>(spec.ranks.size());
  const auto bare = nccl.maker->create(ids("", spec.index), spec.index, size);
  const auto backend = wrapped(spec, bare, group->getStore(), "nccl/");
  Communicator::Parts parts{backend, bare};
  if (nccl.is_deferred) {
    parts.connect = [bare, maker = nccl.maker, device = *spec.device] {
      maker->connect(bare, device);
    };
    parts.make_pair = pair_maker(spec, ids);
  }
  nccl.communicator->fill(std::move(parts));
  group->own(nccl.communicator);
  group->setBackend(at::kCUDA, BackendType::NCCL, backend);
  name(*group, spec);
  if (spec.device && nccl.hides_device) {
    bind_unconnected(group, *spec.device);
  } else if (spec.device && !nccl.is_lazy) {
    backend->eagerConnectSingleDevice(*spec.device);
  }
  if (nccl.reconnects_on) {
    nccl.communicator->warm_up(*nccl.reconnects_on);
  }
  await_init(nccl, needs_its_thread);
  // It was constructed with the longer one of the start-up.
  bare->setTimeout(spec.timeout);
}

void add_shared_nccl(Group& group, const GroupSpec& spec, std::atomic<bool>& needs_its_thread) {
  const auto& nccl = *spec.nccl;
  group.setBoundDeviceId(spec.device);
  group.borrow(nccl.communicator);
  name(group, spec);
  if (!nccl.is_lazy && !nccl.communicator->is_whole()) {
    nccl.communicator->connect();
    await_init(nccl, needs_its_thread);
  }
}

}  // namespace

bool Served::has(BackendType type) const {
  return std::ranges::any_of(bindings, [&](const auto& each) { return each.second == type; });
}

GroupPtr assemble(const GroupSpec& spec, const StorePtr& store, BackendPtr gloo, const Ids& ids,
                  std::atomic<bool>& needs_its_thread) {
  const c10::intrusive_ptr<Group> group =
      c10::make_intrusive<OurGroup>(store, spec.index, static_cast<int>(spec.ranks.size()));
  group->setDefaultBackend(spec.served.bindings.back().second);
  // Before the backends: they take their device from the group as they are set.
  group->setBoundDeviceId(spec.nccl && spec.nccl->hides_device ? std::nullopt : spec.device);
  gloo = wrapped(spec, std::move(gloo), store, "gloo/");
  for (const auto& [kind, type] : spec.served.bindings) {
    if (type == BackendType::GLOO) {
      group->setBackend(kind.type(), type, gloo);
    }
  }
  if (!spec.nccl) {
    name(*group, spec);
  } else if (spec.nccl->is_shared) {
    add_shared_nccl(*group, spec, needs_its_thread);
  } else {
    spec.nccl->communicator->initialising(
        [&] { add_new_nccl(group, spec, ids, needs_its_thread); });
  }
  return group;
}

GroupPtr assemble_released(const GroupSpec& spec, const StorePtr& store, std::string reason,
                           std::function<void()> before_use) {
  const int size = static_cast<int>(spec.ranks.size());
  const c10::intrusive_ptr<Group> group = c10::make_intrusive<OurGroup>(store, spec.index, size);
  group->setDefaultBackend(spec.served.bindings.back().second);
  group->setBoundDeviceId(spec.device);
  std::map<BackendType, BackendPtr> placeholders;
  for (const auto& [kind, type] : spec.served.bindings) {
    const bool coalesces = before_use && type == BackendType::NCCL;
    const BackendPtr made =
        c10::make_intrusive<Placeholder>(spec.index, size, spec.timeout, coalesces);
    group->setBackend(kind.type(), type, placeholders.emplace(type, made).first->second);
  }
  name(*group, spec);
  group->start_released(std::move(reason), std::move(before_use));
  return group;
}

}  // namespace rankgroups
