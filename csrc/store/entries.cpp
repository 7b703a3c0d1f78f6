#include "store/entries.h"

namespace rankgroups {
namespace {

Sink into(std::vector<std::string>& values) {
  return {&values, [](void* list, Slice value) {
            static_cast<std::vector<std::string>*>(list)->push_back(value.text());
          }};
}

}  // namespace

std::string pack(const Entries& entries) {
  std::vector<Slice> fields;
  for (const auto& [key, value] : entries) {
    fields.insert(fields.end(), {Slice::of(key), Slice::of(value)});
  }
  std::vector<std::string> packed;
  callbacks->pack(fields.data(), fields.size(), into(packed));
  return std::move(packed.at(0));
}

std::optional<Entries> unpack(std::string_view bytes) {
  std::vector<std::string> fields;
  if (!callbacks->unpack(Slice::of(bytes), into(fields))) {
    return std::nullopt;
  }
  Entries entries;
  for (size_t i = 0; i < fields.size(); i += 2) {
    entries.emplace(std::move(fields[i]), Slice::of(fields[i + 1]).bytes());
  }
  return entries;
}

}  // namespace rankgroups
