#include "gloo/address_book.h"

#include <future>
#include <thread>

#include "gloo/listener.h"
#include "timing.h"

namespace rankgroups {
namespace {

// gloo sets its own key, and waits for and gets each peer's. It uses nothing else.
class BookView : public c10d::Store {
 public:
  BookView(std::shared_ptr<AddressBook> book, std::shared_ptr<const GlooSpec> spec,
           AddressBook::Reader reader)
      : book_(std::move(book)), spec_(std::move(spec)), reader_(std::move(reader)) {}

  void set(const std::string& key, const Bytes& value) override {
    book_->write(*spec_, key, claim(spec_->on_demand ? with_nonce(value) : value));
  }
  Bytes get(const std::string& key) override {
    return reader_ ? reader_(key) : book_->read(*spec_, key);
  }

  // `get` does the waiting.
  void wait(const std::vector<std::string>&) override {}
  void wait(const std::vector<std::string>&, const Millis&) override {}

  StorePtr clone() override { return c10::make_intrusive<BookView>(book_, spec_, reader_); }
  int64_t add(const std::string&, int64_t) override { refuse(); }
  bool deleteKey(const std::string&) override { refuse(); }
  bool check(const std::vector<std::string>&) override { refuse(); }
  int64_t getNumKeys() override { refuse(); }

 private:
  [[noreturn]] static void refuse() {
    C10_THROW_ERROR(NotImplementedError, "this store only exchanges gloo's addresses");
  }

  const std::shared_ptr<AddressBook> book_;
  const std::shared_ptr<const GlooSpec> spec_;
  const AddressBook::Reader reader_;
};

std::string entry_name(const GlooSpec& spec, const std::string& key) {
  return spec.name + "/" + key;
}

// gloo's key is an interface and a rank, and a group's name may hold slashes too.
std::string group_in(const std::string& entry) {
  return entry.substr(0, entry.rfind('/', entry.rfind('/') - 1));
}

constexpr const char* kAbsent = "absent";

// Reads a key in one round trip, by swapping a marker for itself. Another thread may be blocked in
// this store, holding its connection, on something that follows from this read; so a slow read is
// repeated on a new connection. Starting with one would hide a dead store behind torch's retries.
std::string peek(const StorePtr& store, const std::string& key) {
  std::packaged_task read([store, key] { return store->compareSet(key, kAbsent, kAbsent); });
  auto value = read.get_future();
  std::thread(std::move(read)).detach();
  if (value.wait_for(kSlowRead) == std::future_status::ready) {
    return value.get();
  }
  return store->clone()->compareSet(key, kAbsent, kAbsent);
}

}  // namespace

StorePtr AddressBook::view(std::shared_ptr<const GlooSpec> spec, Reader reader) {
  std::lock_guard lock(mutex_);
  groups_.insert(spec->name);
  return c10::make_intrusive<BookView>(shared_from_this(), std::move(spec), std::move(reader));
}

void AddressBook::constructor_ended() {
  std::lock_guard lock(mutex_);
  ++settled_count_;
  settled_.notify_one();
}

void AddressBook::await_constructors(size_t count) {
  std::unique_lock lock(mutex_);
  settled_.wait(lock, [&] { return settled_count_ >= count; });
}

std::string AddressBook::addresses(bool later) {
  std::lock_guard lock(mutex_);
  return pack(later ? own_later_ : own_now_);
}

void AddressBook::open(const std::vector<std::string_view>& peers, Remote remote) {
  {
    std::lock_guard lock(mutex_);
    for (const auto packed : peers) {
      take_in(packed);
    }
    remote_ = std::move(remote);
    if (state_ == State::kGathering) {
      state_ = State::kOpen;
    }
  }
  opened_.notify_all();
}

void AddressBook::cancel() {
  std::lock_guard lock(mutex_);
  state_ = State::kCancelled;
  opened_.notify_all();
}

bool AddressBook::was_opened() {
  std::lock_guard lock(mutex_);
  return remote_.store.defined();
}

std::vector<std::string> AddressBook::stray_keys() {
  std::lock_guard lock(mutex_);
  return stray_keys_;
}

void AddressBook::write(const GlooSpec& spec, const std::string& key, const Bytes& value) {
  const auto entry = entry_name(spec, key);
  std::unique_lock lock(mutex_);
  known_[entry] = value;
  if (state_ != State::kOpen) {
    (spec.on_demand ? own_later_ : own_now_)[entry] = value;
    return;
  }
  const auto stray_key = stray_keys_.emplace_back(remote_.later_prefix + entry);
  lock.unlock();
  remote_.store->set(stray_key, pack({{entry, value}}));
}

Bytes AddressBook::read(const GlooSpec& spec, const std::string& key) {
  const auto entry = entry_name(spec, key);
  std::unique_lock lock(mutex_);
  if (state_ == State::kGathering && !known_.contains(entry)) {
    ++settled_count_;
    settled_.notify_one();
    opened_.wait(lock, [&] { return state_ != State::kGathering; });
  }
  if (state_ == State::kCancelled) {
    throw Cancelled();
  }
  if (!known_.contains(entry)) {
    lock.unlock();
    const auto packed = poll_stray(entry);
    lock.lock();
    take_in(packed);
  }
  const auto found = known_.find(entry);
  TORCH_CHECK(found != known_.end(), "a peer published no address as ", entry,
              "; every member must have the group, and list the same number of interfaces in "
              "GLOO_SOCKET_IFNAME");
  return found->second;
}

void AddressBook::take_in(std::string_view packed) {
  auto entries = unpack(packed);
  TORCH_CHECK(entries, "the store holds a truncated or foreign value as a peer's addresses; ",
              "use a store that nothing else writes rankgroups' keys to");
  // A peer's value also covers its groups that this rank is not in.
  for (auto& [entry, value] : *entries) {
    if (groups_.contains(group_in(entry))) {
      known_.try_emplace(entry, std::move(value));
    }
  }
}

std::optional<Bytes> AddressBook::own(const GlooSpec& spec, size_t interface) {
  return find(spec, c10::str(interface, "/", spec.index));
}

std::optional<Bytes> AddressBook::find(const GlooSpec& spec, const std::string& key) {
  std::lock_guard lock(mutex_);
  const auto found = known_.find(entry_name(spec, key));
  return found == known_.end() ? std::nullopt : std::optional(found->second);
}

void AddressBook::fetch(const GlooSpec& spec, int index) {
  const auto peer = spec.ranks.at(index);
  std::string packed;
  try {
    packed = peek(remote_.store, remote_.later_prefix + std::to_string(peer));
  } catch (const std::exception& error) {
    C10_THROW_ERROR(DistStoreError,
                    c10::str("the first use of rank ", peer, " in an on-demand group needs the ",
                             "store at ", remote_.where, ", which is gone; keep its host running, ",
                             "or pass connect=\"eager\": ", without_backtrace(error)));
  }
  TORCH_CHECK(packed != kAbsent, "rank ", peer, " has destroyed the group that it is needed in");
  std::lock_guard lock(mutex_);
  take_in(packed);
}

// A blocking get would hold the connection's lock against the other constructors.
std::string AddressBook::poll_stray(const std::string& entry) {
  const auto key = remote_.later_prefix + entry;
  for (Millis pause{1}; !remote_.store->check({key}); pause = std::min(pause * 2, kAddressPoll)) {
    std::this_thread::sleep_for(pause);
    if (std::lock_guard lock(mutex_); state_ == State::kCancelled) {
      throw Cancelled();
    }
  }
  return remote_.store->get_to_str(key);
}

}  // namespace rankgroups
