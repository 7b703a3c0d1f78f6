#include "group/group.h"

#include "group/versioned.h"

namespace rankgroups {
namespace {

// Stands for the parts of a batch that have gone through different backends.
class AllOf : public ForwardedWork {
 public:
  explicit AllOf(std::vector<WorkPtr> works)
      : ForwardedWork(works.back()), all_(std::move(works)) {}

  bool wait(Millis timeout) override {
    return std::ranges::all_of(all_, [&](const auto& work) { return work->wait(timeout); });
  }
  bool isCompleted() override {
    return std::ranges::all_of(all_, [](const auto& work) { return work->isCompleted(); });
  }
  void synchronize() override {
    std::ranges::for_each(all_, [](const auto& work) { work->synchronize(); });
  }

 private:
  const std::vector<WorkPtr> all_;
};

}  // namespace

void Group::own(CommunicatorPtr communicator) {
  communicator->hold();
  communicator_ = std::move(communicator);
}

// `setBackend` would bind the backend anew, which may connect it.
void Group::borrow(CommunicatorPtr communicator) {
  own(std::move(communicator));
  const auto backend = communicator_->parts().backend;
  TORCH_CHECK(backend, "the group whose communicator it was to share has been destroyed");
  name_.emplace();
  deviceTypes_.insert(at::kCUDA);
  deviceTypeToBackendType_[at::kCUDA] = NCCL;
  deviceTypeToBackend_[at::kCUDA] = backendTypeToBackend_[NCCL] = backend;
}

void Group::record_order_in(std::shared_ptr<Order> order) {
  std::lock_guard lock(mutex_);
  if (order_) {
    order_->end_coalescing(this);
  } else if (!tally_->closed) {
    name_hash_ = std::hash<std::string>()(getGroupName());
    order_ = std::move(order);
    ++order_->groups;
  }
}

const std::string& Group::getGroupName() const {
  return name_ ? *name_ : ProcessGroup::getGroupName();
}

void Group::setGroupName(const std::string& name) {
  if (!name_) {
    return ProcessGroup::setGroupName(name);
  }
  name_ = name;
  if (backendTypeToBackend_.contains(GLOO)) {
    getBackend(GLOO)->setGroupUid(name);
  }
}

void Group::setGroupDesc(const std::string& description) {
  if (!name_) {
    return ProcessGroup::setGroupDesc(description);
  }
  pg_desc_ = description;
  if (backendTypeToBackend_.contains(GLOO)) {
    getBackend(GLOO)->setGroupDesc(description);
  }
}

void Group::require_own_turn() {
  TORCH_CHECK_WITH(DistBackendError, state_ != State::kEnded, "the group \"", pg_desc_,
                   "\" has been destroyed or aborted");
  TORCH_CHECK_WITH(DistBackendError, !communicator_->has_ended(), "the group \"", pg_desc_,
                   "\" has a communicator that has been aborted or shut down");
  const void* other = communicator_->coalescing.load(std::memory_order_relaxed);
  TORCH_CHECK(!other || other == this, "the group \"", pg_desc_,
              "\" was used while another group of its communicator was coalescing operations; "
              "leave one of them out of RANKGROUPS_SHARE or share=");
  if (order_ && (other = order_->coalescing.load(std::memory_order_relaxed)) && other != this) {
    order_->has_overlapped = true;
  }
}

bool Group::enter(bool on_gpu) {
  const bool on_nccl = on_gpu && communicator_;
  if (on_nccl) {
    require_own_turn();
    if (auto* batch = Coalescing::of(this)) {
      if (std::exchange(batch->is_put_off, false)) {
        open(*batch);
      }
      batch->has_operations = true;
    }
    tally_->on_nccl.fetch_add(1, std::memory_order_relaxed);
  }
  tally_->operations.fetch_add(1, std::memory_order_relaxed);
  return on_nccl;
}

WorkPtr Group::measured(c10::function_ref<WorkPtr()> start) {
  if (communicator_->is_whole()) {
    return communicator_->tie(start());
  }
  WorkPtr work;
  communicator_->initialising([&] { work = start(); });
  return communicator_->tie(std::move(work));
}

WorkPtr Group::run_collective(bool on_gpu, c10::function_ref<WorkPtr()> start) {
  const auto call = admit();
  if (!enter(on_gpu)) {
    return start();
  }
  if (order_) {
    order_->add(name_hash_);
  }
  if (!communicator_->is_whole()) {
    communicator_->connect();
  }
  return measured(start);
}

WorkPtr Group::listed(c10::function_ref<WorkPtr()> start_on_gloo) {
  const auto add = [this](WorkPtr work) { return transfers_.add(std::move(work)); };
  const Substitute<WorkPtr> substitute(add);
  return substitute.of(start_on_gloo());
}

WorkPtr Group::run_transfer(bool sends, Tensors& tensors, int peer, int tag,
                            c10::function_ref<WorkPtr()> start) {
  const auto call = admit();
  if (!enter(is_on_gpu(tensors))) {
    return listed(start);
  }
  tally_->transfers.fetch_add(1, std::memory_order_relaxed);
  if (communicator_->is_whole() && communicator_->pair_count() == 0) {
    return measured(start);
  }
  auto* batch = Coalescing::of(this);
  const bool is_batched = batch && batch->backend;
  const auto pair = is_batched ? communicator_->pair_with(peer) : communicator_->route_to(peer);
  if (!pair) {
    // torch has all members take part in a group's first batch.
    communicator_->connect();
    return measured(start);
  }
  auto post = [=, this]() mutable {
    const int other = 1 - pair->getRank();
    return hooked(sends, tensors, peer, [&] {
      return sends ? pair->send(tensors, other, tag) : pair->recv(tensors, other, tag);
    });
  };
  if (!is_batched) {
    return communicator_->tie(post());
  }
  batch->in_pairs[peer].emplace_back(post);
  return {};
}

WorkPtr Group::send(Tensors& tensors, int peer, int tag) {
  const auto start = [&] { return ProcessGroup::send(tensors, peer, tag); };
  return run_transfer(true, tensors, peer, tag, start);
}

WorkPtr Group::recv(Tensors& tensors, int peer, int tag) {
  const auto start = [&] { return ProcessGroup::recv(tensors, peer, tag); };
  return run_transfer(false, tensors, peer, tag, start);
}

WorkPtr Group::recvAnysource(Tensors& tensors, int tag) {
  const auto call = admit();
  const auto start = [&] { return ProcessGroup::recvAnysource(tensors, tag); };
  return enter(is_on_gpu(tensors)) ? start() : listed(start);
}

// It refuses nothing by itself, since torch aborts all groups inside a batch of the default one.
void Group::startCoalescing(c10::DeviceType device) {
  const auto call = count_call();
  if (device != at::kCUDA || !backendTypeToBackend_.contains(NCCL)) {
    return ProcessGroup::startCoalescing(device);
  }
  if (state() != State::kLive) {
    Coalescing::begin(this).is_put_off = true;
    return;
  }
  require_own_turn();
  open(Coalescing::begin(this));
}

void Group::open(Coalescing& batch) {
  measured([&] { return ProcessGroup::startCoalescing(at::kCUDA), WorkPtr(); });
  batch.communicator = communicator_;
  batch.backend = backend_of(NCCL);
  communicator_->coalescing = this;
  if (order_) {
    order_->coalescing = this;
  }
}

WorkPtr Group::endCoalescing(c10::DeviceType device) {
  const auto call = count_call();
  auto batch = device == at::kCUDA ? Coalescing::take(this) : std::nullopt;
  if (!batch) {
    return ProcessGroup::endCoalescing(device);
  }
  if (!batch->backend || state() != State::kLive) {
    batch->abandon();
    TORCH_CHECK_WITH(DistBackendError, !batch->has_operations, "the group \"", pg_desc_,
                     "\" was aborted while it was coalescing operations");
    return {};
  }
  communicator_->coalescing = nullptr;
  if (order_) {
    order_->end_coalescing(this);
  }
  std::vector<WorkPtr> works{communicator_->tie(ProcessGroup::endCoalescing(device))};
  // NCCL's own batches must not nest.
  for (const auto& [peer, posts] : batch->in_pairs) {
    const auto pair = communicator_->pair_with(peer);
    TORCH_CHECK_WITH(DistBackendError, pair, "the group \"", pg_desc_, "\" has been aborted");
    pair->startCoalescing();
    std::ranges::for_each(posts, &std::function<void()>::operator());
    works.push_back(communicator_->tie(pair->endCoalescing()));
  }
  std::erase(works, WorkPtr());
  if (works.size() > 1) {
    return c10::make_intrusive<AllOf>(std::move(works));
  }
  return works.empty() ? WorkPtr() : works[0];
}

void Group::connect() {
  const auto call = admit();
  if (communicator_) {
    communicator_->connect();
  }
}

void Group::warm_up(at::Device device) {
  const auto call = admit();
  require_own_turn();
  communicator_->warm_up(device);
}

GroupPtr Group::adopt_split(c10::function_ref<GroupPtr()> split) {
  const auto call = admit();
  ++tally_->splits;
  const auto communicator = std::make_shared<Communicator>();
  const auto adopt = [&](GroupPtr made) { return as_ours(made, communicator); };
  const Substitute<GroupPtr> substitute(adopt);
  GroupPtr made;
  communicator->initialising([&] {
    if (communicator_ && bound_device_id_) {
      communicator->init_begins(true, bound_device_id_);
    }
    made = split();
  });
  return substitute.of(made);
}

GroupPtr Group::as_ours(const GroupPtr& made, const CommunicatorPtr& communicator) const {
  c10::intrusive_ptr<Group> child =
      c10::make_intrusive<OurGroup>(made->getStore(), made->getRank(), made->getSize());
  child->backendType_ = made->getBackendType();
  child->bound_device_id_ = made->getBoundDeviceId();
  child->pg_desc_ = made->getGroupDesc();
  for (const auto& device : made->getDeviceTypes()) {
    const auto type = deviceTypeToBackendType_.at(device.type());
    const auto backend = made->getBackend(device.type());
    child->deviceTypes_.insert(device.type());
    child->deviceTypeToBackendType_[device.type()] = type;
    child->deviceTypeToBackend_[device.type()] = child->backendTypeToBackend_[type] = backend;
    if (type == NCCL) {
      communicator->init_begins(true, bound_device_id_);
      communicator->fill({backend, backend});
      child->own(communicator);
    }
  }
  return child;
}

}  // namespace rankgroups
