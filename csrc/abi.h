// Generated from rust/driver/src/abi.rs by `cargo test`. Include driver.h instead.
// clang-format off

#pragma once

namespace rankgroups {

enum class Query : uint32_t {
  Set,
  Append,
  CompareSet,
  Add,
  Delete,
  Check,
  Wait,
  MultiGet,
  Timeout,
  SetTimeout,
  Reconnect,
};

struct Slice {
  const uint8_t *data;
  size_t size;
  static Slice of(const auto& range) { return {reinterpret_cast<const uint8_t*>(range.data()), range.size()}; }
  std::string_view view() const { return {reinterpret_cast<const char*>(data), size}; }
  std::string text() const { return std::string(view()); }
  Bytes bytes() const { return {data, data + size}; }
};

struct Opening {
  Slice place;
  Slice prefix;
  int64_t timeout;
  uint32_t file_users;
  int32_t listener;
  uint16_t port;
  bool serves;
  bool is_counted;
  bool use_libuv;
};

struct Sink {
  void *list;
  void (*push_to)(void *list, Slice value);
  void push(const auto& value) const { push_to(list, Slice::of(value)); }
};

struct Output {
  Sink values;
  int64_t number;
  Handle *handle;
};

struct Progress {
  std::atomic<size_t> step;
  std::atomic<bool> needs_its_thread;
};

struct Meeting {
  Handle *store;
  Handle *home;
  Handle *const *ids;
  size_t id_count;
  const Slice *addresses;
  size_t address_count;
  Slice store_name;
  Slice prefix;
  Slice later_prefix;
  Progress *progress;
};

struct RollCall {
  Slice prefix;
  Slice pair;
  uint64_t timeout;
  const std::atomic<bool> *is_aborted;
  void (*take_store)(void *store, Handle *met_in);
  void *store;
};

struct Callbacks {
  void (*pack)(const Slice *entries, size_t count, Sink packed);
  bool (*unpack)(Slice packed, Sink entries);
  const void *(*hold_first_use)(PyObject *object);
  void (*release_first_use)(const void *held);
  PyObject *(*call_the_roll)(const void *held, const RollCall *asked);
};

struct Functions {
  bool (*open)(const Opening *opening, Output *output);
  bool (*ask)(Handle *store,
              Query query,
              const Slice *arguments,
              size_t count,
              int64_t number,
              Output *output);
  bool (*prepare)(Handle *builder, Slice address, Output *output);
  bool (*connect)(Handle *builder, const Meeting *meeting, Output *output);
  void (*release)(Handle *handle);
  void (*set_callbacks)(const Callbacks *callbacks);
  Handle *(*from_python)(PyObject *object);
  PyObject *(*to_python)(Handle *handle);
};

}  // namespace rankgroups
