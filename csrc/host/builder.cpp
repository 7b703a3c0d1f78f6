#include "host/builder.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "gloo/lean_gloo.h"
#include "store/id_store.h"

namespace rankgroups {
namespace {

StorePtr under(const std::string& prefix, const StorePtr& store) {
  return c10::make_intrusive<c10d::PrefixStore>(prefix, store);
}

// The check-in of a call for all ranks compares only what all of them know.
void require_agreement(const GroupSpec& spec, const StorePtr& store) {
  if (const auto& own = spec.nccl->agreement; !own.empty()) {
    const auto bytes = store->compareSet("shares", {}, Bytes(own.begin(), own.end()));
    if (spec.index == 0) {
      spec.nccl->communicator->keys->add(store, "shares");
    }
    const std::string first(bytes.begin(), bytes.end());
    TORCH_CHECK(
        first == own, "the members of the group \"", spec.description,
        "\" disagree on sharing: here it has ", own, ", and on another rank ", first,
        "; give all members the same options and timeouts, and destroy groups on all alike");
  }
}

// The members of a lazy init meet in a roll call, and not in `met_in`.
Ids ids_for(const NcclSpec& nccl, std::optional<at::Device> device, const StorePtr& home,
            const std::string& prefix, const StorePtr& met_in) {
  const auto meet = [device, prefix, roll_call = nccl.roll_call,
                     met_in = nccl.roll_call && !nccl.reconnects_on ? StorePtr() : met_in,
                     own = std::weak_ptr(nccl.communicator)](const std::string& pair) {
    if (!roll_call) {
      return met_in;
    }
    const auto communicator = own.lock();
    TORCH_CHECK(communicator, "this group has been destroyed, and cannot be used");
    const auto store =
        met_in && pair.empty() ? met_in : communicator->meet(roll_call, prefix, pair);
    communicator->init_begins(pair.empty(), device);
    return store;
  };
  return [=, keys = nccl.communicator->keys, timeout = nccl.peer_timeout](const std::string& pair,
                                                                          int index) {
    // A lazy backend of the older class may connect pairs by itself, and names them in its keys.
    return id_store(home, index, timeout, [=](const std::string& in_key) {
      return keys->noting(prefix + "ids/" + pair, meet(pair + in_key));
    });
  };
}

}  // namespace

std::shared_ptr<Batch> Builder::swap_batch(std::shared_ptr<Batch> batch) {
  std::lock_guard lock(mutex_);
  TORCH_CHECK(!batch || !is_cancelled_, "the call was cancelled");
  return std::exchange(batch_, std::move(batch));
}

std::array<std::string, 2> Builder::prepare(const std::string& address) {
  swap_batch(nullptr);
  std::vector<GlooSpec> specs;
  for (const auto& spec : specs_) {
    if (spec.served.has(BackendType::GLOO)) {
      specs.push_back(spec);
    }
  }
  const auto batch = std::make_shared<Batch>(std::move(specs), gloo_, address);
  swap_batch(batch);
  return {batch->addresses(false), batch->addresses(true)};
}

std::vector<std::string> Builder::connect(const Rendezvous& rendezvous, Progress& progress) {
  std::unique_lock lock(mutex_);
  const auto batch = batch_;
  lock.unlock();
  TORCH_CHECK(batch, "the call was cancelled");
  if (current_device_) {
    c10::impl::getDeviceGuardImpl(current_device_->type())->setDevice(*current_device_);
  }
  auto backends = batch->connect(rendezvous.addresses, rendezvous.remote);
  auto gloo = std::make_move_iterator(backends.begin());
  std::vector<GroupPtr> groups;
  // One at a time, in the order that all ranks share: NCCL's initialisation blocks.
  for (const auto& spec : specs_) {
    TORCH_CHECK(!is_cancelled_, "the call was cancelled");
    ++progress.step;
    auto own = spec.served.has(BackendType::GLOO) ? *gloo++ : BackendPtr();
    groups.push_back(build(spec, std::move(own), rendezvous, progress));
  }
  swap_batch(nullptr);
  if (std::lock_guard guard(mutex_); !is_cancelled_) {
    groups_ = std::move(groups);
  }
  return batch->stray_keys();
}

GroupPtr Builder::build(const GroupSpec& spec, BackendPtr gloo, const Rendezvous& rendezvous,
                        Progress& progress) const {
  const auto prefix = c10::str(rendezvous.prefix, "/", spec.name, "/");
  const auto store = under(prefix, rendezvous.home);
  if (gloo) {
    static_cast<LeanGloo&>(*gloo).set_store(store);
  }
  Ids ids;
  if (spec.nccl) {
    const auto met_in = rendezvous.ids.at(progress.step);
    ids = ids_for(*spec.nccl, spec.device, store, prefix, met_in);
    require_agreement(spec, under(prefix, met_in));
  }
  return assemble(spec, store, std::move(gloo), ids, progress.needs_its_thread);
}

std::vector<GroupPtr> Builder::take_groups() {
  std::lock_guard lock(mutex_);
  return std::exchange(groups_, {});
}

void Builder::cancel() {
  is_cancelled_ = true;
  if (const auto batch = swap_batch(nullptr)) {
    batch->cancel();
  }
  take_groups();
}

GroupPtr build_unchecked(const GroupSpec& spec, const StorePtr& store,
                         const std::vector<std::string>& interfaces, Millis peer_timeout,
                         std::atomic<bool>& needs_its_thread) {
  BackendPtr gloo;
  if (spec.served.has(BackendType::GLOO)) {
    gloo = gloo_without_exchange(store, spec.index, static_cast<int>(spec.ranks.size()), interfaces,
                                 spec.on_demand, peer_timeout, spec.timeout);
  }
  const auto ids = [ids = under("cuda/", store)](const std::string&, int) { return ids; };
  return assemble(spec, store, std::move(gloo), ids, needs_its_thread);
}

}  // namespace rankgroups
