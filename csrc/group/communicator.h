// One NCCL backend, which several groups may hold.
#pragma once

#include "group/memory.h"
#include "store/spent_keys.h"

namespace rankgroups {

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
    std::shared_ptr<SpentKeys> keys = nullptr;
  };

  // It is empty before the first group holds it, and after the last has let go.
  Parts parts() const;
  void fill(Parts parts);
  void hold();
  // Returns whether that was the last group.
  bool release();
  int groups() const { return groups_; }
  // Whether one more group, with this timeout, may hold it.
  bool can_serve(Millis timeout) const;

  // Whether it has connected all its members, and how many pairs of them apart from that.
  bool is_whole() const { return is_whole_; }
  int pair_count() const { return pair_count_; }
  // What its inits have taken of the device's memory.
  std::optional<int64_t> memory() const;

  // Runs what may initialise it. `init_begins` is called inside, before each init.
  void measure(c10::function_ref<void()> work);
  void init_begins(bool is_whole, std::optional<at::Device> device);

  // Does nothing unless it is deferred and has yet to connect. Blocks for all members.
  void connect();
  // While it is deferred, a send or a receive must not wait for other members than its peer.
  // Returns what carries it in place of the backend, if anything does.
  BackendPtr route_to(int peer);
  // Two ranks that have a backend of their own keep it, so that no message overtakes another.
  BackendPtr pair_with(int peer) const;

  // A work of nccl2's points at its backend without owning it, and may be waited for long after a
  // resume. So each work passes through `tie`, and the backends that have ended are `retire`d: they
  // then last as long as those works do.
  WorkPtr tie(WorkPtr work) const;
  void retire(const BackendPtr& backend);

  void shut_down_pairs();
  // Returns whether it is the first time. The older class crashes on a second abort.
  bool abort_pairs();
  bool is_aborted() const { return is_aborted_; }

  // The group that is coalescing its operations.
  std::atomic<const void*> coalescing = nullptr;

 private:
  std::map<int, BackendPtr> take_pairs();

  mutable std::mutex mutex_;
  Parts parts_;
  std::map<int, BackendPtr> pairs_;
  // Set only for nccl2.
  std::shared_ptr<std::vector<BackendPtr>> retired_;
  std::optional<int64_t> memory_;
  std::atomic<int> groups_ = 0, pair_count_ = 0;
  std::atomic<bool> is_whole_ = false, is_aborted_ = false;
};

using CommunicatorPtr = std::shared_ptr<Communicator>;

}  // namespace rankgroups
