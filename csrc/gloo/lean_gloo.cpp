#include "gloo/lean_gloo.h"

#include "forwarded_work.h"
#include "gloo/devices.h"
#include "gloo/listener.h"

namespace rankgroups {
namespace {

class TimedExchange : public ForwardedWork {
 public:
  TimedExchange(WorkPtr work, Millis timeout, std::shared_ptr<void> connections)
      : ForwardedWork(std::move(work)), timeout_(timeout), connections_(std::move(connections)) {}

  bool wait(Millis asked) override {
    return ForwardedWork::wait(asked == kNoTimeout ? timeout_ : asked);
  }

 private:
  const Millis timeout_;
  const std::shared_ptr<void> connections_;
};

// gloo is constructed with a timeout of a year, and would wait so long for a peer's address.
class TimedStore : public c10d::PrefixStore {
 public:
  TimedStore(const StorePtr& store, Millis peer_timeout)
      : PrefixStore("cpu/", store), peer_timeout_(peer_timeout) {}

  using PrefixStore::set;
  using PrefixStore::wait;

  void set(const std::string& key, const Bytes& value) override {
    PrefixStore::set(key, claim(value));
  }

  void wait(const std::vector<std::string>& keys, const Millis& timeout) override {
    PrefixStore::wait(keys, std::min(timeout, peer_timeout_));
  }

 private:
  const Millis peer_timeout_;
};

}  // namespace

LeanGloo::LeanGloo(const StorePtr& store, int rank, int size,
                   const c10::intrusive_ptr<Options>& options)
    : LeanGloo(store, rank, size, options, std::exchange(options->threads, 0)) {}

LeanGloo::LeanGloo(const StorePtr& store, int rank, int size,
                   const c10::intrusive_ptr<Options>& options, int most_workers)
    : ProcessGroupGloo(store, rank, size, options) {
  // split_group builds its child, a stock backend, from these options.
  options->threads = most_workers;
  workInProgress_.resize(most_workers);
}

BackendPtr gloo_without_exchange(const StorePtr& store, int rank, int size,
                                 const std::vector<std::string>& interfaces, bool lazy,
                                 Millis peer_timeout, Millis timeout) {
  auto options = LeanGloo::Options::create(lazy ? peer_timeout : kForever);
  options->devices = new_devices({interfaces, ""}, lazy);
  options->threads = 2 * static_cast<int>(options->devices.size());
  const auto own = c10::make_intrusive<TimedStore>(store, peer_timeout);
  auto backend = c10::make_intrusive<LeanGloo>(own, rank, size, options);
  backend->set_store(store);
  backend->start_with_timeout(timeout);
  backend->add_worker();
  return backend;
}

void LeanGloo::start_with_timeout(Millis timeout) {
  exchange_timeout_ = timeout;
  setTimeout(timeout);
}

WorkPtr LeanGloo::timed(WorkPtr exchange, std::shared_ptr<void> connections) const {
  return c10::make_intrusive<TimedExchange>(std::move(exchange), exchange_timeout_,
                                            std::move(connections));
}

WorkPtr LeanGloo::send(Tensors& tensors, int peer, int tag) {
  return timed(ProcessGroupGloo::send(tensors, peer, tag));
}

WorkPtr LeanGloo::recv(Tensors& tensors, int peer, int tag) {
  return timed(ProcessGroupGloo::recv(tensors, peer, tag));
}

WorkPtr LeanGloo::recvAnysource(Tensors& tensors, int tag) {
  return timed(ProcessGroupGloo::recvAnysource(tensors, tag));
}

#if RANKGROUPS_CAN_RECONFIGURE
void LeanGloo::set_store(const StorePtr& store) {
  c10dStore_ = c10::make_intrusive<c10d::PrefixStore>("cpu/", store);
}

WorkPtr LeanGloo::reconfigure(const c10d::ReconfigureOptions& options) {
  auto work = ProcessGroupGloo::reconfigure(options);
  // The new connections have a timeout of their own.
  exchange_timeout_ = kNoTimeout;
  return work;
}
#else
void LeanGloo::set_store(const StorePtr&) {}
#endif

void LeanGloo::adopt(std::thread thread) {
  std::lock_guard lock(workMutex_);
  threads_.push_back(std::move(thread));
}

void LeanGloo::add_worker() {
  std::lock_guard lock(workMutex_);
  if (threads_.size() == workInProgress_.size()) {
    has_all_workers_ = true;
    return;
  }
  // A worker still lists its work for a moment after it has woken the caller. Work completes only
  // after its future's callbacks, which may wait for a further collective.
  const size_t running = std::ranges::count_if(
      workInProgress_, [](const auto& work) { return work && !work->isCompleted(); });
  if (threads_.empty() || uses_ > kFirstUses || running + workQueue_.size() > threads_.size()) {
    threads_.emplace_back([this, index = static_cast<int>(threads_.size())] { runLoop(index); });
  }
}

WorkPtr LeanGloo::with_worker(WorkPtr queued) {
  queued->getFuture()->addCallback(
      [has_failed = has_failed_](c10::ivalue::Future& own) {
        if (own.hasError()) {
          *has_failed = true;
        }
      },
      /*uses_future=*/false);
  if (!has_all_workers_) {
    ++uses_;
    add_worker();
  }
  return queued;
}

WorkPtr LeanGloo::allgather(TensorLists& out, Tensors& in, const c10d::AllgatherOptions& options) {
  return with_worker(ProcessGroupGloo::allgather(out, in, options));
}

WorkPtr LeanGloo::allgather_coalesced(TensorLists& out, Tensors& in,
                                      const c10d::AllgatherOptions& options) {
  return with_worker(ProcessGroupGloo::allgather_coalesced(out, in, options));
}

WorkPtr LeanGloo::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  return with_worker(ProcessGroupGloo::allreduce(tensors, options));
}

WorkPtr LeanGloo::allreduce_coalesced(Tensors& tensors,
                                      const c10d::AllreduceCoalescedOptions& options) {
  return with_worker(ProcessGroupGloo::allreduce_coalesced(tensors, options));
}

WorkPtr LeanGloo::allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) {
  return with_worker(ProcessGroupGloo::allreduce_sparse(tensors, options));
}

WorkPtr LeanGloo::alltoall(Tensors& out, Tensors& in, const c10d::AllToAllOptions& options) {
  return with_worker(ProcessGroupGloo::alltoall(out, in, options));
}

WorkPtr LeanGloo::RANKGROUPS_ALL_TO_ALL_SINGLE(at::Tensor& out, at::Tensor& in,
                                               std::vector<int64_t>& out_counts,
                                               std::vector<int64_t>& in_counts,
                                               const c10d::AllToAllOptions& options) {
  return with_worker(
      ProcessGroupGloo::RANKGROUPS_ALL_TO_ALL_SINGLE(out, in, out_counts, in_counts, options));
}

WorkPtr LeanGloo::barrier(const c10d::BarrierOptions& options) {
  return with_worker(ProcessGroupGloo::barrier(options));
}

WorkPtr LeanGloo::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  return with_worker(ProcessGroupGloo::broadcast(tensors, options));
}

WorkPtr LeanGloo::gather(TensorLists& out, Tensors& in, const c10d::GatherOptions& options) {
  return with_worker(ProcessGroupGloo::gather(out, in, options));
}

WorkPtr LeanGloo::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  return with_worker(ProcessGroupGloo::reduce(tensors, options));
}

WorkPtr LeanGloo::scatter(Tensors& out, TensorLists& in, const c10d::ScatterOptions& options) {
  return with_worker(ProcessGroupGloo::scatter(out, in, options));
}

}  // namespace rankgroups
