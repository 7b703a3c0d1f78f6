// Stands between gloo's constructors and the store, so that one exchange serves them all.
#pragma once

#include <condition_variable>
#include <functional>
#include <unordered_set>

#include "store/entries.h"

namespace rankgroups {

struct GlooSpec {
  std::string name;
  // Global ranks in group-rank order.
  std::vector<uint64_t> ranks;
  int index = 0;
  bool on_demand = false;
  Millis timeout{0};
};

// Where to find what the exchange did not bring.
struct Remote {
  StorePtr store;
  // The store's address, for messages.
  std::string where;
  // Followed by a global rank, the key of that rank's addresses for first use.
  std::string later_prefix;
};

// Unwinds a constructor whose call has failed. torch would log a std::runtime_error.
struct Cancelled : std::exception {};

// First the book gathers what the constructors publish, and parks each at its first read of a
// peer's address. Then it is opened with the peers' addresses, or cancelled.
class AddressBook : public std::enable_shared_from_this<AddressBook> {
 public:
  using Reader = std::function<Bytes(const std::string& key)>;

  // The store to give to one group's constructor. A `reader` answers its reads in the book's place.
  StorePtr view(std::shared_ptr<const GlooSpec> spec, Reader reader = {});

  // Notes that a constructor has returned or thrown, and so will never park.
  void constructor_ended();
  // Waits until so many constructors have parked or ended.
  void await_constructors(size_t count);
  std::string addresses(bool later);

  void open(const std::vector<std::string_view>& peers, Remote remote);
  void cancel();
  bool was_opened();

  // Keys written straight to the store: a group's second interface is published only once its
  // first is connected.
  std::vector<std::string> stray_keys();

  void write(const GlooSpec& spec, const std::string& key, const Bytes& value);
  // What this rank has written for the interface of that index.
  std::optional<Bytes> own(const GlooSpec& spec, size_t interface);
  // For an eager group. Blocks until the peer's address is there.
  Bytes read(const GlooSpec& spec, const std::string& key);

  // For an on-demand group: what is known already, and a read from the store of the rest of a
  // peer's addresses, by its group rank.
  std::optional<Bytes> find(const GlooSpec& spec, const std::string& key);
  void fetch(const GlooSpec& spec, int peer);

 private:
  enum class State { kGathering, kOpen, kCancelled };

  void take_in(std::string_view packed);
  std::string poll_stray(const std::string& entry);

  std::mutex mutex_;
  std::condition_variable settled_, opened_;
  State state_ = State::kGathering;
  size_t settled_count_ = 0;
  std::unordered_set<std::string> groups_;
  Entries known_, own_now_, own_later_;
  std::vector<std::string> stray_keys_;
  Remote remote_;
};

}  // namespace rankgroups
