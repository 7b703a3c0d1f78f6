// The ProcessGroup that rankgroups hands out. It counts its use, may share its NCCL backend, and
// outlives its backends.
#pragma once

#include "group/coalescing.h"
#include "group/job.h"
#include "group/tally.h"
#include "group/transfers.h"
#include "group/watched.h"

namespace rankgroups {

using GroupPtr = c10::intrusive_ptr<c10d::ProcessGroup>;
using BackendType = c10d::ProcessGroup::BackendType;

// life.cpp has every change of state.
enum class State {
  // It holds its communicator, which may still be lazy.
  kLive,
  // It holds its communicator, and refuses every operation.
  kPaused,
  // torch has shut it down or aborted it. As on stock torch, its gloo backend goes on working.
  kEnded,
  // It refuses every operation, and is to get new backends.
  kReleased,
};

class Group : public Watched<c10d::ProcessGroup> {
 public:
  using Watched::Watched;
  ~Group() override { change(Event::kDrop); }

  // Takes the communicator of the NCCL backend that it has been given.
  void own(CommunicatorPtr communicator);
  // Takes another group's NCCL backend, which keeps that group's name.
  void borrow(CommunicatorPtr communicator);
  // Counts it among its duplicates. Call it before the group is used with new backends.
  void record_order_in(std::shared_ptr<Order> order);
  void set_store(StorePtr store) { store_ = std::move(store); }
  // Connects a deferred communicator, for a use that does not pass through the group.
  void connect();
  // Connects a lazy communicator and runs a collective on it, which is not counted.
  void warm_up(at::Device device);

  // A group whose communicator has been ended through another group has ended too.
  State state() const;
  // These three return whether its state allowed the change. Operations then raise `reason`.
  bool pause(std::string reason) { return change(Event::kPause, std::move(reason)); }
  bool wake() { return change(Event::kWake); }
  bool release(std::string reason, bool aborts);
  // For a group that has only placeholders. It calls `before_use`, if any, before it refuses.
  void start_released(std::string reason, std::function<void()> before_use);

  // Whether it has been aborted, or an operation on its present backends has failed.
  bool has_failed() const;
  // Whether a thread is starting an operation.
  bool is_called() const { return calls_ > 0; }
  // In any group. A signal handler or a hook may run inside one.
  static inline thread_local int calls_on_this_thread = 0;
  // Waits for what is pending on gloo, and returns whether that has ended. It breaks nothing.
  bool finish_on_gloo(Millis timeout);
  // Closes its gloo connections, if it has any, which fails their operations on every member.
  void cut_gloo(const std::string& reason);
  // Ends a released group's backends. Unless it `aborts`, NCCL's waits for its other members, and
  // so starts only `after` the one before it in the order that they share.
  Job end_backends(bool aborts, std::optional<Job> after);
  // These two need the GIL, which keeps most other threads out of the tables of backends. The
  // group must be released, and not `is_called`.
  Job drop_backends();
  void take_over(Group& fresh);
  bool has_backends() const { return has_backends_; }

  const std::shared_ptr<Tally>& tally() const { return tally_; }
  // Null without NCCL.
  const CommunicatorPtr& communicator() const { return communicator_; }
  // Aborts or shuts down its communicator for all the groups that hold it.
  void end_communicator(bool aborts);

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
  // Shows the group's hooks a send or a receive that does not pass through torch's dispatcher.
  virtual WorkPtr hooked(bool sends, Tensors& tensors, int peer,
                         c10::function_ref<WorkPtr()> start) = 0;

 private:
  enum class Event { kPause, kWake, kShutDown, kAbort, kDrop, kSuspend, kCut, kTakeOver };
  bool change(Event event, std::string reason = {});

  // Held while an operation starts, so that its backends stay in the tables.
  [[nodiscard]] auto count_call() {
    Coalescing::abandon_ended();
    ++calls_, ++calls_on_this_thread;
    return c10::make_scope_exit([this] { --calls_, --calls_on_this_thread; });
  }
  [[nodiscard]] auto admit() {
    if (state_ == State::kReleased) {
      call_before_use();
    }
    auto call = count_call();
    if (const State now = state_; now == State::kPaused || now == State::kReleased) {
      refuse();
    }
    return call;
  }
  void call_before_use();
  [[noreturn]] void refuse();
  BackendPtr backend_of(BackendType type) const;
  void replace_backend(BackendType type, const BackendPtr& backend);
  WorkPtr run_transfer(bool sends, Tensors& tensors, int peer, int tag,
                       c10::function_ref<WorkPtr()> start);
  WorkPtr listed(c10::function_ref<WorkPtr()> start_on_gloo);
  GroupPtr as_ours(const GroupPtr& made, const CommunicatorPtr& communicator) const;
  // Counts an operation. Returns whether it goes to NCCL.
  bool enter(bool on_gpu);
  void require_own_turn();
  void open(Coalescing& batch);
  WorkPtr measured(c10::function_ref<WorkPtr()> start);

  const std::shared_ptr<Tally> tally_ = std::make_shared<Tally>();
  CommunicatorPtr communicator_;
  std::shared_ptr<Order> order_;
  uint64_t name_hash_ = 0;
  // It keeps its name here once a backend may have another's, or none.
  std::optional<std::string> name_;
  Transfers transfers_;
  std::atomic<int> calls_ = 0;

  // Guards each change of what follows, and of the tables of backends.
  mutable std::mutex mutex_;
  std::atomic<State> state_ = State::kLive;
  std::string refusal_;
  std::function<void()> before_use_;
  // Once it has left its communicator: whether that is to end with it.
  std::atomic<bool> ends_communicator_ = false;
  std::atomic<bool> has_backends_ = true, is_aborted_ = false;
};

// Ends the operations of a group that torch has built, as far as its backends allow.
Job abort_foreign(GroupPtr group, std::string reason);

}  // namespace rankgroups
