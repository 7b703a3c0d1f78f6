// The ProcessGroup that rankgroups hands out. It counts its use, and may share its NCCL backend.
#pragma once

#include "group/communicator.h"
#include "group/tally.h"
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

 private:
  WorkPtr run_transfer(Tensors& tensors, int peer, c10::function_ref<WorkPtr()> start,
                       c10::function_ref<WorkPtr(c10d::Backend&, int)> start_in_pair);
  // Counts an operation. Returns whether it goes to NCCL.
  bool enter(bool on_gpu);
  void require_own_turn();
  WorkPtr measured(c10::function_ref<WorkPtr()> start);
  void close();

  const std::shared_ptr<Tally> tally_ = std::make_shared<Tally>();
  CommunicatorPtr communicator_;
  std::shared_ptr<Order> order_;
  uint64_t name_hash_ = 0;
  // Only a borrower keeps its name here.
  std::optional<std::string> name_;
  std::atomic<bool> is_closed_ = false, has_left_others_ = false;
};

// As in `Watched`, only the signature that this torch has is compiled.
template <class Base>
class Splitting : public Base {
 public:
  using Base::Base;
  using Text = std::optional<std::string>;
  using Options = std::optional<c10::intrusive_ptr<c10d::Backend::Options>>;

  GroupPtr splitGroup(const std::vector<int>& ranks, const std::optional<Millis>& timeout,
                      const Options& options, const Text& name, const Text& description) {
    return this->adopt_split(
        [&] { return Base::splitGroup(ranks, timeout, options, name, description); });
  }

  GroupPtr splitGroup(const std::vector<int>& ranks, const std::optional<Millis>& timeout,
                      const Options& options, const Text& name, const Text& description,
                      const std::optional<std::vector<c10::Device>>& devices) {
    return this->adopt_split(
        [&] { return Base::splitGroup(ranks, timeout, options, name, description, devices); });
  }
};

// The class to construct.
using SplittingGroup = Splitting<Group>;

}  // namespace rankgroups
