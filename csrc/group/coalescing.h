// A group's NCCL operations between startCoalescing and endCoalescing.
#pragma once

#include "group/communicator.h"

namespace rankgroups {

// torch never ends a batch in which an operation has raised. Its older class then leaves the thread
// inside ncclGroupStart, where the operations of every later communicator would only be queued. So
// each thread lists its own batches, and abandons those that can no longer be ended.
struct Coalescing {
  // Both are null before it has opened, and once it has been abandoned.
  CommunicatorPtr communicator;
  BackendPtr backend;
  // Whether it was started while its group had no backend, and is to open at its first operation.
  bool is_put_off = false;
  bool has_operations = false;
  // By peer, the operations that go through a pair's backend.
  std::map<int, std::vector<std::function<void()>>> in_pairs;

  static Coalescing* of(const void* group) {
    return by_group && by_group->contains(group) ? &by_group->at(group) : nullptr;
  }

  static Coalescing& begin(const void* group) {
    if (auto stale = take(group); stale && stale->backend && stale->communicator->has_ended()) {
      stale->abandon();
    }
    by_group = by_group ? by_group : new ByGroup;
    return (*by_group)[group];
  }

  static std::optional<Coalescing> take(const void* group) {
    if (!of(group)) {
      return std::nullopt;
    }
    auto taken = std::move(by_group->extract(group).mapped());
    if (by_group->empty()) {
      delete std::exchange(by_group, nullptr);
    }
    return taken;
  }

  static void abandon_ended() {
    if (by_group) {
      for (auto& [group, own] : *by_group) {
        if (own.backend && own.communicator->has_ended()) {
          own.abandon();
        }
      }
    }
  }

  void abandon() {
    is_put_off = false;
    in_pairs.clear();
    try {
      if (const auto ended = std::exchange(backend, nullptr)) {
        std::exchange(communicator, nullptr)->coalescing = nullptr;
        ended->endCoalescing();
      }
    } catch (const std::exception&) {
      // The backend has failed already.
    }
  }

 private:
  using ByGroup = std::map<const void*, Coalescing>;
  // A pointer, since no backend may be freed as a thread or the process exits.
  static inline thread_local ByGroup* by_group = nullptr;
};

}  // namespace rankgroups
