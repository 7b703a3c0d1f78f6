#include "store/id_store.h"

#include "store/entries.h"

namespace rankgroups {
namespace {

using Keys = std::vector<std::string>;

// The older class numbers its ids, or names them after a pair of ranks.
bool is_numbered(const std::string& key) {
  return !key.empty() && key.find_first_not_of("0123456789:") == std::string::npos;
}

bool are_ids(const Keys& keys) {
  return !keys.empty() && std::ranges::all_of(keys, [](const std::string& key) {
    return is_numbered(key) || key.starts_with("UniqueNCCLID:") ||
           key.find("nccl_storekey_") != std::string::npos;
  });
}

// It is a PrefixStore so that torch can find the job's store beneath it, to poll for dump requests.
class IdStore : public c10d::PrefixStore {
 public:
  IdStore(const StorePtr& home, int index, Millis peer_timeout, Meet meet)
      : PrefixStore("cuda/", home),
        index_(index),
        peer_timeout_(peer_timeout),
        meet_(std::move(meet)) {}

  StorePtr clone() override {
    return c10::make_intrusive<IdStore>(store_->clone(), index_, peer_timeout_, meet_);
  }

  void set(const std::string& key, const Bytes& value) override {
    are_ids({key}) ? store_for(key)->set(key, value) : PrefixStore::set(key, value);
  }

  Bytes get(const std::string& key) override {
    return are_ids({key}) ? read({key}, peer_timeout_)[0] : PrefixStore::get(key);
  }

  std::vector<Bytes> multiGet(const Keys& keys) override {
    return are_ids(keys) ? read(keys, peer_timeout_) : PrefixStore::multiGet(keys);
  }

  void wait(const Keys& keys) override {
    are_ids(keys) ? void(read(keys, peer_timeout_)) : PrefixStore::wait(keys);
  }

  void wait(const Keys& keys, const Millis& timeout) override {
    are_ids(keys) ? void(read(keys, std::max(timeout, peer_timeout_)))
                  : PrefixStore::wait(keys, timeout);
  }

 private:
  StorePtr store_for(const std::string& key) {
    const auto pair = is_numbered(key) && key.find(':') != std::string::npos ? key : "";
    std::unique_lock lock(mutex_);
    if (!stores_.contains(pair)) {
      lock.unlock();
      auto met = meet_(pair);
      lock.lock();
      stores_.emplace(pair, std::move(met));
    }
    return stores_.at(pair);
  }

  // The newer class waits and then gets, so what a wait has read is kept.
  std::vector<Bytes> read(const Keys& keys, Millis timeout) {
    std::unique_lock lock(mutex_);
    if (!std::ranges::all_of(keys, [&](const auto& key) { return known_.contains(key); })) {
      lock.unlock();
      auto found = fetch(*store_for(keys[0]), keys, timeout);
      lock.lock();
      known_.merge(found);
    }
    std::vector<Bytes> ids;
    for (const auto& key : keys) {
      ids.push_back(known_.at(key));
    }
    return ids;
  }

  // A large communicator has an id per 128 ranks, and every member needs them all. The first
  // gathers them under one key, since a store's work goes by keys more than by bytes.
  Entries fetch(c10d::Store& store, const Keys& keys, Millis timeout) const {
    if (keys.size() == 1) {
      return {{keys[0], await_value(store, keys[0], timeout)}};
    }
    const auto gathered = keys[0] + "/all";
    if (index_ != 0) {
      const auto bytes = await_value(store, gathered, timeout);
      auto ids = unpack({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
      TORCH_CHECK(ids, "the store holds a truncated or foreign value as NCCL's ids");
      return *ids;
    }
    store.wait(keys, timeout);
    const auto values = store.multiGet(keys);
    Entries ids;
    for (size_t i = 0; i < keys.size(); ++i) {
      ids.emplace(keys[i], values[i]);
    }
    store.set(gathered, pack(ids));
    return ids;
  }

  // A get would wait once more. Swapping a marker for itself reads in one round trip.
  static Bytes await_value(c10d::Store& store, const std::string& key, Millis timeout) {
    store.wait({key}, timeout);
    return store.compareSet(key, Bytes{0}, Bytes{0});
  }

  const int index_;
  const Millis peer_timeout_;
  const Meet meet_;
  std::mutex mutex_;
  std::map<std::string, StorePtr> stores_;
  Entries known_;
};

}  // namespace

StorePtr id_store(const StorePtr& home, int index, Millis peer_timeout, Meet meet) {
  return c10::make_intrusive<IdStore>(home, index, peer_timeout, std::move(meet));
}

}  // namespace rankgroups
