// The functions by which the Rust driver and this module call each other. rust/python/src/native.rs
// declares the same.
#pragma once

#include <atomic>

#include "torch_compat.h"

namespace rankgroups {

struct Slice {
  const char* data;
  size_t size;

  std::string_view view() const { return {data, size}; }
  std::string text() const { return {data, size}; }
  Bytes bytes() const { return {data, data + size}; }
};

template <class Range>
Slice slice_of(const Range& range) {
  return {reinterpret_cast<const char*>(range.data()), range.size()};
}

// A list of values, each of which is copied as it is pushed.
struct Sink {
  void* list;
  void (*push_to)(void* list, Slice value);

  void push(const auto& value) const { push_to(list, slice_of(value)); }
};

// A store, a builder or an exception, while the driver holds it.
struct Handle {
  virtual ~Handle() = default;
};

// After a failure: the exception's class and message, whether it is foreign, and the exception.
struct Output {
  Sink values;
  int64_t number;
  Handle* handle;
};

struct Opening {
  // A numeric address, or a path.
  Slice place;
  // Empty for none.
  Slice prefix;
  int64_t timeout;
  // The world's size for a file, and otherwise 0.
  uint32_t file_users;
  // -1 for none.
  int32_t listener;
  uint16_t port;
  bool serves, is_counted, use_libuv;
};

enum class Query : uint32_t {
  kSet,
  kAppend,
  kCompareSet,
  kAdd,
  kDelete,
  kCheck,
  kWait,
  kMultiGet,
  kTimeout,
  kSetTimeout,
  kReconnect,
};

struct Progress {
  std::atomic<size_t> step;
  std::atomic<bool> needs_its_thread;
};

struct Meeting {
  Handle *store, *home;
  // One per step.
  Handle* const* ids;
  size_t id_count;
  const Slice* addresses;
  size_t address_count;
  Slice store_name, prefix, later_prefix;
  Progress* progress;
};

// The driver's format for several keys and values, which come in turn.
struct Codec {
  void (*pack)(const Slice* entries, size_t count, Sink);
  bool (*unpack)(Slice packed, Sink);
};

struct Functions {
  // These return whether they have succeeded.
  bool (*open)(const Opening*, Output*);
  bool (*ask)(Handle* store, Query, const Slice* arguments, size_t count, int64_t number, Output*);
  bool (*prepare)(Handle* builder, Slice address, Output*);
  bool (*connect)(Handle* builder, const Meeting*, Output*);
  void (*release)(Handle*);
  void (*set_codec)(const Codec*);
  // These need the GIL, and return null with a Python error set. An exception is raised so.
  Handle* (*from_python)(PyObject*);
  PyObject* (*to_python)(Handle*);
};

}  // namespace rankgroups
