// Builds one call's groups, on the driver's threads.
#pragma once

#include "gloo/batch.h"
#include "host/process_group.h"

namespace rankgroups {

// Where the members have met.
struct Rendezvous {
  // A connection that is not otherwise in use, with what gloo needs to read addresses later.
  Remote remote;
  // The job's own store, and the prefix of the groups' keys in it.
  StorePtr home;
  std::string prefix;
  // One per step: gloo's handshakes, and then each group.
  std::vector<StorePtr> ids;
  std::vector<std::string_view> addresses;
};

class Builder {
 public:
  // `specs` are in connection order. NCCL is initialised with `current_device` as its thread's.
  Builder(std::vector<GroupSpec> specs, GlooSettings gloo, std::optional<at::Device> current_device)
      : specs_(std::move(specs)), gloo_(std::move(gloo)), current_device_(current_device) {}

  // Does what needs no peer, in place of what it did before. Returns this rank's addresses: those
  // of eager groups, and those of on-demand ones.
  std::array<std::string, 2> prepare(const std::string& address);

  // Blocks for the other members. Returns the keys that it has written for them.
  std::vector<std::string> connect(const Rendezvous& rendezvous, Progress& progress);

  // Once the call has committed: one group per spec.
  std::vector<GroupPtr> take_groups();

  // Drops all that it has made, or will yet make.
  void cancel();

 private:
  std::shared_ptr<Batch> swap_batch(std::shared_ptr<Batch> batch);
  GroupPtr build(const GroupSpec& spec, BackendPtr gloo, const Rendezvous& rendezvous,
                 Progress& progress) const;

  const std::vector<GroupSpec> specs_;
  const GlooSettings gloo_;
  const std::optional<at::Device> current_device_;

  std::mutex mutex_;
  std::atomic<bool> is_cancelled_ = false;
  std::shared_ptr<Batch> batch_;
  std::vector<GroupPtr> groups_;
};

// A group whose other members run torch's own code, and so meet it in `store` by torch's keys.
GroupPtr build_unchecked(const GroupSpec& spec, const StorePtr& store,
                         const std::vector<std::string>& interfaces, Millis peer_timeout,
                         std::atomic<bool>& needs_its_thread);

}  // namespace rankgroups
