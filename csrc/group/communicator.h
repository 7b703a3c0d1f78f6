// The owner of one NCCL backend, which several groups may hold, and of its pairs' backends.
#pragma once

#include "group/environment.h"
#include "group/memory.h"
#include "store/spent_keys.h"

namespace rankgroups {

// Returns the backend inside any checking wrapper.
BackendPtr unwrapped(const BackendPtr& backend);

// Waits for a lazy communicator's members, or for a pair of them such as "0:2". Returns the store
// that they have met in, or null once `is_aborted`. `prefix` is that of the communicator's keys.
using CallTheRoll = std::function<StorePtr(const std::string& prefix, const std::string& pair,
                                           Millis timeout, const std::atomic<bool>& is_aborted)>;

class Communicator {
 public:
  struct Parts {
    // What groups hold, and the same out of any checking wrapper.
    BackendPtr backend, bare;
    // Set if it is deferred: lazy, where torch would have connected it at once. It then behaves as
    // if torch had.
    std::function<void()> connect = nullptr;
    // Makes a connected backend for this rank and a peer.
    std::function<BackendPtr(int peer)> make_pair = nullptr;
  };

  // Its inits run under `environment`. Without one, it takes that of its first init.
  explicit Communicator(std::optional<Environment> environment = {})
      : environment_(std::move(environment)) {}

  // The parts are empty before the first group holds it, and after the last has left.
  Parts parts() const;
  void fill(Parts parts);
  void hold();
  // Returns whether that was the last group.
  bool leave();
  int groups() const { return groups_; }
  // Whether one more group, with this timeout, may hold it.
  bool can_serve(Millis timeout) const;

  // Whether it has ever connected all its members, and how many pairs of them apart from that.
  bool is_whole() const { return is_whole_; }
  int pair_count() const { return pair_count_; }
  // These describe its inits so far: where, under which variables, and the memory that they took.
  std::optional<at::Device> device() const;
  std::optional<Environment> environment() const;
  std::optional<int64_t> memory() const;

  // Runs what may initialise it. `init_begins` is called inside, before each init.
  void initialising(c10::function_ref<void()> work);
  void init_begins(bool is_whole, std::optional<at::Device> device);
  // Calls the roll before a lazy init. One failure is final, since torch has counted the attempt.
  StorePtr meet(const CallTheRoll& call, const std::string& prefix, const std::string& pair);

  // Does nothing unless it is deferred and has yet to connect. Blocks for all members.
  void connect();
  // Connects it however it is lazy, by running a collective.
  void warm_up(at::Device device);
  // While it is deferred, a send or a receive must not wait for other members than its peer.
  // Returns what carries it in place of the backend, if anything does.
  BackendPtr route_to(int peer);
  // Two ranks that have a backend of their own keep it, so that no message overtakes another.
  BackendPtr pair_with(int peer) const;

  // Whether an operation has failed. On a GPU that shows nowhere else until the next one starts.
  bool has_failed() const;
  bool is_paused() const { return is_paused_; }
  // NCCL's own suspend or resume, which waits for the other members.
  void set_paused(bool is_paused);
  // These take the backend, since the parts have gone by then. Each acts at most once.
  void shut_down(const BackendPtr& backend);
  void abort(const BackendPtr& backend, std::string reason = "the group has been aborted");
  bool is_aborted() const { return is_aborted_; }
  bool has_ended() const { return is_aborted_ || is_shut_down_; }

  // A work of nccl2's points at its backend without owning it, and may be waited for long after a
  // resume. So each work passes through `tie`, and an ended communicator's backend is `retire`d: it
  // then lasts, with the pairs' backends, as long as those works do.
  WorkPtr tie(WorkPtr work) const;
  void retire(const BackendPtr& backend);

  const std::shared_ptr<SpentKeys> keys = std::make_shared<SpentKeys>();
  // The group that is coalescing its operations.
  std::atomic<const void*> coalescing = nullptr;

 private:
  // By ascending peer, which forms no cycle, and then `last` if it is not null.
  std::vector<BackendPtr> pairs_and(const BackendPtr& last) const;
  void drop_pairs();

  mutable std::mutex mutex_;
  Parts parts_;
  std::map<int, BackendPtr> pairs_;
  // Set only for nccl2.
  std::shared_ptr<std::vector<BackendPtr>> retired_;
  std::optional<at::Device> device_;
  std::optional<Environment> environment_;
  std::optional<int64_t> memory_;
  std::optional<std::string> first_use_failure_;
  std::string abort_reason_;
  std::atomic<int> groups_ = 0, pair_count_ = 0;
  std::atomic<bool> is_whole_ = false, is_paused_ = false;
  std::atomic<bool> is_shut_down_ = false, is_freed_ = false, is_aborted_ = false;
  // Held throughout an abort, so that a second caller does not return before it is over.
  std::recursive_mutex abort_mutex_;
};

using CommunicatorPtr = std::shared_ptr<Communicator>;

}  // namespace rankgroups
