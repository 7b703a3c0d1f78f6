#include "group/group.h"

#include <ATen/ops/zeros.h>

#include <span>

#include "group/versioned.h"

namespace rankgroups {
namespace {

void end_window(std::atomic<const void*>& coalescing, const void* group) {
  coalescing.compare_exchange_strong(group, nullptr);
}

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
  if (!order_ && !is_closed_) {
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
  TORCH_CHECK(!has_left_others_ && (!is_closed_ || communicator_->is_whole()), "the group \"",
              pg_desc_, "\" has been destroyed");
  TORCH_CHECK_WITH(DistBackendError, is_closed_ || !communicator_->is_aborted(), "the group \"",
                   pg_desc_, "\" shares its communicator with a group that has been aborted");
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
  communicator_->measure([&] { work = start(); });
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

WorkPtr Group::run_transfer(Tensors& tensors, int peer, int tag, c10::function_ref<WorkPtr()> start,
                            InPair in_pair) {
  const auto call = admit();
  if (!enter(is_on_gpu(tensors))) {
    return listed(start);
  }
  tally_->transfers.fetch_add(1, std::memory_order_relaxed);
  if (communicator_->is_whole() && communicator_->pair_count() == 0) {
    return measured(start);
  }
  const bool is_batched = communicator_->coalescing;
  const auto pair = is_batched ? communicator_->pair_with(peer) : communicator_->route_to(peer);
  if (!pair) {
    // torch has all members take part in a group's first batch.
    communicator_->connect();
    return measured(start);
  }
  auto post = [=]() mutable { return (*pair.*in_pair)(tensors, 1 - pair->getRank(), tag); };
  if (!is_batched) {
    return communicator_->tie(post());
  }
  batched_[peer].emplace_back(post);
  return {};
}

WorkPtr Group::send(Tensors& tensors, int peer, int tag) {
  const auto start = [&] { return ProcessGroup::send(tensors, peer, tag); };
  return run_transfer(tensors, peer, tag, start, &c10d::Backend::send);
}

WorkPtr Group::recv(Tensors& tensors, int peer, int tag) {
  const auto start = [&] { return ProcessGroup::recv(tensors, peer, tag); };
  return run_transfer(tensors, peer, tag, start, &c10d::Backend::recv);
}

WorkPtr Group::recvAnysource(Tensors& tensors, int tag) {
  const auto call = admit();
  const auto start = [&] { return ProcessGroup::recvAnysource(tensors, tag); };
  return enter(is_on_gpu(tensors)) ? start() : listed(start);
}

void Group::startCoalescing(c10::DeviceType device) {
  const auto call = admit();
  if (device != at::kCUDA || !communicator_) {
    return ProcessGroup::startCoalescing(device);
  }
  require_own_turn();
  measured([&] { return ProcessGroup::startCoalescing(device), WorkPtr(); });
  communicator_->coalescing = this;
  if (order_) {
    order_->coalescing = this;
  }
}

WorkPtr Group::endCoalescing(c10::DeviceType device) {
  if (device == at::kCUDA && communicator_) {
    end_window(communicator_->coalescing, this);
    if (order_) {
      end_window(order_->coalescing, this);
    }
  }
  std::vector<WorkPtr> works{ProcessGroup::endCoalescing(device)};
  // NCCL's own batches must not nest.
  for (const auto& [peer, posts] : std::exchange(batched_, {})) {
    const auto pair = communicator_->pair_with(peer);
    pair->startCoalescing();
    std::ranges::for_each(posts, &std::function<void()>::operator());
    works.push_back(pair->endCoalescing());
  }
  // The last stands for all. Waiting for the others holds up only the stream.
  for (const auto& work : std::span(works).first(works.size() - 1)) {
    if (work) {
      work->wait();
    }
  }
  return device == at::kCUDA && communicator_ ? communicator_->tie(works.back()) : works.back();
}

void Group::warm_up(at::Device device) {
  const auto call = admit();
  require_own_turn();
  communicator_->measure([&] {
    const auto parts = communicator_->parts();
    TORCH_CHECK(parts.bare, "the group \"", pg_desc_, "\" has been destroyed");
    if (parts.connect && !communicator_->is_whole()) {
      parts.connect();
    }
    Tensors one{at::zeros({1}, at::TensorOptions(device).dtype(at::kFloat))};
    parts.bare->allreduce(one)->wait();
  });
}

GroupPtr Group::adopt_split(c10::function_ref<GroupPtr()> split) {
  const auto call = admit();
  ++tally_->splits;
  const auto communicator = std::make_shared<Communicator>();
  const auto adopt = [&](GroupPtr made) { return as_ours(made, communicator); };
  const Substitute<GroupPtr> substitute(adopt);
  GroupPtr made;
  communicator->measure([&] {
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

void Group::close() {
  if (is_closed_.exchange(true)) {
    return;
  }
  tally_->closed = Tally::tick();
  if (order_) {
    end_window(order_->coalescing, this);
    --order_->groups;
  }
  if (communicator_) {
    end_window(communicator_->coalescing, this);
    has_left_others_ = !communicator_->release();
  }
}

void Group::shutdown() {
  close();
  if (communicator_ && !has_left_others_) {
    communicator_->shut_down_pairs();
  }
  for (const auto& [type, backend] : backendTypeToBackend_) {
    if (type != NCCL || !has_left_others_) {
      backend->shutdown();
    }
  }
}

void Group::abort() {
  tally_->was_aborted = true;
  const bool ends_nccl = communicator_ && !has_left_others_ && communicator_->abort_pairs();
  for (const auto& [type, backend] : backendTypeToBackend_) {
    if (type != NCCL || ends_nccl || !communicator_) {
      backend->abort();
    }
  }
  close();
}

void Group::release_resources() {
  close();
  ProcessGroup::release_resources();
}

}  // namespace rankgroups
