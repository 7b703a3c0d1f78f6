// What is counted of a group's use. It may outlive the group, to be saved at exit.
#pragma once

#include <atomic>
#include <cstdint>

namespace rankgroups {

struct Tally {
  std::atomic<uint64_t> operations = 0;
  // Of those, the ones that went to NCCL; and of these, the sends and receives.
  std::atomic<uint64_t> on_nccl = 0, transfers = 0;
  std::atomic<uint64_t> splits = 0;
  std::atomic<bool> was_aborted = false;
  // Places in the order in which this process has opened and closed groups. It is 0 while open.
  const uint64_t opened = tick();
  std::atomic<uint64_t> closed = 0;

  static uint64_t tick() {
    static std::atomic<uint64_t> ticks = 0;
    return ++ticks;
  }
};

// In which order a rank has used the NCCL groups that could have one communicator.
struct Order {
  // How many of them are open.
  std::atomic<int> groups = 0;
  // Of the groups' names, one for each collective. Threads that race only make it differ.
  std::atomic<uint64_t> digest = 0;
  // The group that is coalescing its operations, and whether another has been used meanwhile.
  std::atomic<const void*> coalescing = nullptr;
  std::atomic<bool> has_overlapped = false;

  void end_coalescing(const void* group) { coalescing.compare_exchange_strong(group, nullptr); }

  void leave(const void* group) {
    end_coalescing(group);
    --groups;
  }

  void add(uint64_t name_hash) {
    const auto mixed = (digest.load(std::memory_order_relaxed) ^ name_hash) * 0x9e3779b97f4a7c15;
    digest.store(mixed ^ mixed >> 32, std::memory_order_relaxed);
  }
};

}  // namespace rankgroups
