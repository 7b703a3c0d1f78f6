// The ProcessGroup that rankgroups hands out. It counts its use, may share its NCCL backend, and
// outlives its backends.
#pragma once

#include "group/communicator.h"
#include "group/released.h"
#include "group/tally.h"
#include "group/transfers.h"
#include "group/watched.h"

namespace rankgroups {

using GroupPtr = c10::intrusive_ptr<c10d::ProcessGroup>;
using BackendType = c10d::ProcessGroup::BackendType;

class Group : public Watched<c10d::ProcessGroup> {
 public:
  using Watched::Watched;
  ~Group() override { close(); }

  // Takes the communicator of the NCCL backend that it has been given.
  void own(CommunicatorPtr communicator);
  // Takes another group's NCCL backend, which keeps that group's name.
  void borrow(CommunicatorPtr communicator);
  // Before its first use.
  void record_order_in(std::shared_ptr<Order> order);
  // Connects a lazy communicator and runs a collective on it, which is not counted.
  void warm_up(at::Device device);

  // While there is a reason, every operation raises it.
  void bar(std::optional<std::string> reason);
  bool was_refused() const { return was_refused_; }
  // Whether a thread is starting an operation; and whether nothing is pending on gloo either.
  bool is_called() const { return calls_ > 0; }
  bool is_idle();
  void finish_transfers() { transfers_.finish(); }
  // Closes its gloo connections, if it has any, which fails their operations on every member.
  void cut_gloo(const std::string& reason) { cut_gloo(backend_of(GLOO), reason); }
  // What ends its pending operations with an error, without waiting for a peer.
  std::vector<std::function<void()>> cuts(const std::string& reason);
  // These two need the GIL, which keeps most other threads out of the tables of backends. It must
  // be barred, and releases nothing while it `is_called`.
  std::shared_ptr<Released> release();
  // `fresh` is of no use afterwards.
  void take_over(Group& fresh, bool takes_store);

  const std::shared_ptr<Tally>& tally() const { return tally_; }
  // Null without NCCL.
  const CommunicatorPtr& communicator() const { return communicator_; }

  const std::string& getGroupName() const override;
  void setGroupName(const std::string& name) override;
  void setGroupDesc(const std::string& description) override;

  WorkPtr send(Tensors& tensors, int peer, int tag) override;
  WorkPtr recv(Tensors& tensors, int peer, int tag) override;
  WorkPtr recvAnysource(Tensors& tensors, int tag) override;
  void startCoalescing(c10::DeviceType device) override;
  WorkPtr endCoalescing(c10::DeviceType device) override;

  // The communicator ends with the last of its groups.
  void shutdown() override;
  // Ends the communicator for all its groups, since nothing less releases a blocked operation.
  void abort() override;
  void release_resources() override;

 protected:
  WorkPtr run_collective(bool on_gpu, c10::function_ref<WorkPtr()> start) override;
  // Runs torch's split, and returns the child as one of ours.
  GroupPtr adopt_split(c10::function_ref<GroupPtr()> split);
  virtual void restore_hooks() = 0;

 private:
  // Held while an operation starts.
  [[nodiscard]] auto admit() {
    ++calls_;
    auto leave = c10::make_scope_exit([this] { --calls_; });
    if (is_barred_) {
      refuse();
    }
    return leave;
  }
  [[noreturn]] void refuse();
  BackendPtr backend_of(BackendType type) const;
  void cut_gloo(const BackendPtr& backend, const std::string& reason);
  void replace_backend(BackendType type, const BackendPtr& backend);
  // `in_pair` starts it on a backend of just this rank and the peer.
  using InPair = WorkPtr (c10d::Backend::*)(Tensors&, int, int);
  WorkPtr run_transfer(Tensors& tensors, int peer, int tag, c10::function_ref<WorkPtr()> start,
                       InPair in_pair);
  WorkPtr listed(c10::function_ref<WorkPtr()> start_on_gloo);
  GroupPtr as_ours(const GroupPtr& made, const CommunicatorPtr& communicator) const;
  // Counts an operation. Returns whether it goes to NCCL.
  bool enter(bool on_gpu);
  void require_own_turn();
  WorkPtr measured(c10::function_ref<WorkPtr()> start);
  void close();

  const std::shared_ptr<Tally> tally_ = std::make_shared<Tally>();
  CommunicatorPtr communicator_;
  std::shared_ptr<Order> order_;
  uint64_t name_hash_ = 0;
  // It keeps its name here once a backend may have another's, or none.
  std::optional<std::string> name_;
  std::atomic<bool> is_closed_ = false, has_left_others_ = false, is_released_ = false;
  // By peer, the part of an open batch that goes through a pair's backend.
  std::map<int, std::vector<std::function<void()>>> batched_;
  Transfers transfers_;
  std::atomic<int> calls_ = 0;
  std::atomic<bool> is_barred_ = false, was_refused_ = false;
  std::mutex bar_mutex_;
  std::string bar_;
};

}  // namespace rankgroups
