#include "gloo/on_demand/backend.h"

#include "gloo/on_demand/first_use.h"

namespace rankgroups {

OnDemandGloo::OnDemandGloo(const StorePtr& store, int rank, int size,
                           const c10::intrusive_ptr<Options>& options, std::shared_ptr<Links> links)
    : LinksHolder{std::move(links)}, LeanGloo(store, rank, size, options) {
  links_->attach(contexts_);
}

WorkPtr OnDemandGloo::send(Tensors& tensors, int peer, int tag) {
  auto deferred = defer(c10d::OpType::SEND, tensors, peer, tag);
  return deferred ? deferred : timed(ProcessGroupGloo::send(tensors, peer, tag), links_);
}

WorkPtr OnDemandGloo::recv(Tensors& tensors, int peer, int tag) {
  auto deferred = defer(c10d::OpType::RECV, tensors, peer, tag);
  return deferred ? deferred : timed(ProcessGroupGloo::recv(tensors, peer, tag), links_);
}

WorkPtr OnDemandGloo::recvAnysource(Tensors& tensors, int tag) {
  if (uses_links_) {
    links_->start(others());
  }
  return timed(ProcessGroupGloo::recvAnysource(tensors, tag), links_);
}

#if RANKGROUPS_CAN_RECONFIGURE
WorkPtr OnDemandGloo::reconfigure(const c10d::ReconfigureOptions& options) {
  auto work = LeanGloo::reconfigure(options);
  uses_links_ = false;
  links_->close();
  return work;
}
#endif

WorkPtr OnDemandGloo::defer(c10d::OpType op, Tensors& tensors, int peer, int tag) {
  // torch refuses anything else before it touches the pair.
  const bool valid = tensors.size() == 1 && !tensors[0].is_sparse() && tensors[0].is_contiguous() &&
                     tag >= 0 && peer >= 0 && peer < size_ && peer != rank_;
  const Links::Key key{tag % contexts_.size(), peer};
  if (!valid || !uses_links_ || !links_->is_new(key)) {
    return {};
  }
  auto& tensor = tensors[0];
  const bool sends = op == c10d::OpType::SEND;
  const size_t bytes = tensor.nbytes();
  void* data = sends ? const_cast<void*>(tensor.const_data_ptr()) : tensor.mutable_data_ptr();
  const auto& context = contexts_[key.first];
  auto owned = context->createUnboundBuffer(data, bytes);
  auto* buffer = reinterpret_cast<tcp::UnboundBuffer*>(owned.get());
  WorkPtr work;
  if (sends) {
    work = c10::make_intrusive<SendWork>(tensor, std::move(owned), ++seq_);
  } else {
    work = c10::make_intrusive<RecvWork>(tensor, std::move(owned), op, ++seq_, "gloo:recv");
  }
  const auto post = [=] {
    sends ? buffer->send(peer, tag, 0, bytes) : buffer->recv(peer, tag, 0, bytes);
  };
  links_->defer(key, {buffer, post});
  return first_exchange(links_, key, std::move(work), exchange_timeout());
}

WorkPtr OnDemandGloo::around(int64_t root, Millis timeout,
                             c10::function_ref<WorkPtr()> collective) {
  if (!uses_links_ || root < 0 || root >= size_) {
    return collective();
  }
  auto pending = links_->start(root == rank_ ? others() : std::vector{static_cast<int>(root)});
  auto work = collective();
  if (pending.empty()) {
    return work;
  }
  const auto is_queued = [this, own = work.get()]() -> std::optional<bool> {
    const std::unique_lock lock(workMutex_, std::try_to_lock);
    const auto is_own = [&](const auto& queued) { return queued.get() == own; };
    return lock ? std::optional(std::ranges::any_of(workQueue_, is_own)) : std::nullopt;
  };
  timeout = timeout == c10d::kUnsetTimeout ? options_->timeout : timeout;
  links_->require(pending, *work, timeout, is_queued);
  return first_collective(links_, std::move(pending), std::move(work));
}

std::vector<int> OnDemandGloo::others() const {
  std::vector<int> peers(size_);
  std::iota(peers.begin(), peers.end(), 0);
  peers.erase(peers.begin() + rank_);
  return peers;
}

WorkPtr OnDemandGloo::alltoall(Tensors& out, Tensors& in, const c10d::AllToAllOptions& options) {
  return around(rank_, options.timeout, [&] { return LeanGloo::alltoall(out, in, options); });
}

WorkPtr OnDemandGloo::RANKGROUPS_ALL_TO_ALL_SINGLE(at::Tensor& out, at::Tensor& in,
                                                   std::vector<int64_t>& out_counts,
                                                   std::vector<int64_t>& in_counts,
                                                   const c10d::AllToAllOptions& options) {
  return around(rank_, options.timeout, [&] {
    return LeanGloo::RANKGROUPS_ALL_TO_ALL_SINGLE(out, in, out_counts, in_counts, options);
  });
}

WorkPtr OnDemandGloo::gather(TensorLists& out, Tensors& in, const c10d::GatherOptions& options) {
  return around(options.rootRank, options.timeout,
                [&] { return LeanGloo::gather(out, in, options); });
}

WorkPtr OnDemandGloo::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  return around(options.rootRank, options.timeout,
                [&] { return LeanGloo::reduce(tensors, options); });
}

WorkPtr OnDemandGloo::scatter(Tensors& out, TensorLists& in, const c10d::ScatterOptions& options) {
  return around(options.rootRank, options.timeout,
                [&] { return LeanGloo::scatter(out, in, options); });
}

}  // namespace rankgroups
