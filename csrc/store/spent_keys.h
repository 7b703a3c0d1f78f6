// The keys that a rank has written for one communicator, so that they can go with it.
#pragma once

#include "torch_compat.h"

namespace rankgroups {

class SpentKeys : public std::enable_shared_from_this<SpentKeys> {
 public:
  void add(const StorePtr& store, const std::string& key) {
    std::lock_guard lock(mutex_);
    keys_.emplace_back(store, key);
  }

  // `store` under a prefix. What is set through it is added.
  StorePtr noting(const std::string& prefix, const StorePtr& store) {
    return c10::make_intrusive<Noting>(prefix, store, shared_from_this());
  }

  // A store that has gone needs no tidying.
  void delete_all() {
    std::lock_guard lock(mutex_);
    for (const auto& [store, key] : std::exchange(keys_, {})) {
      try {
        store->deleteKey(key);
      } catch (const c10::DistError&) {
      }
    }
  }

 private:
  struct Noting : c10d::PrefixStore {
    Noting(const std::string& prefix, const StorePtr& store, std::shared_ptr<SpentKeys> keys)
        : PrefixStore(prefix, store), keys_(std::move(keys)) {}

    using PrefixStore::set;
    void set(const std::string& key, const Bytes& value) override {
      PrefixStore::set(key, value);
      keys_->add(store_, joinKey(key));
    }

    const std::shared_ptr<SpentKeys> keys_;
  };

  std::mutex mutex_;
  std::vector<std::pair<StorePtr, std::string>> keys_;
};

}  // namespace rankgroups
