#include "bundle.h"

namespace rankgroups {
namespace {

// A field is its length as four little-endian bytes, then its content. A bundle is two fields:
// the body and its checksum. The body is a field for each key and each value.
void put(std::string& out, std::string_view field) {
  for (int shift = 0; shift < 32; shift += 8) {
    out.push_back(static_cast<char>(field.size() >> shift));
  }
  out.append(field);
}

std::optional<std::string_view> take(std::string_view& bytes) {
  if (bytes.size() < 4) {
    return std::nullopt;
  }
  size_t length = 0;
  for (int i = 0; i < 4; ++i) {
    length |= size_t{static_cast<uint8_t>(bytes[i])} << (8 * i);
  }
  if (bytes.size() - 4 < length) {
    return std::nullopt;
  }
  auto field = bytes.substr(4, length);
  bytes.remove_prefix(4 + length);
  return field;
}

// 64-bit FNV-1a.
std::string checksum(std::string_view body) {
  uint64_t hash = 0xcbf29ce484222325;
  for (uint8_t byte : body) {
    hash = (hash ^ byte) * 0x100000001b3;
  }
  return std::to_string(hash);
}

}  // namespace

std::string pack(const Entries& entries) {
  std::string body, bundle;
  for (const auto& [key, value] : entries) {
    put(body, key);
    put(body, {reinterpret_cast<const char*>(value.data()), value.size()});
  }
  if (!body.empty()) {
    put(bundle, body);
    put(bundle, checksum(body));
  }
  return bundle;
}

std::optional<Entries> unpack(std::string_view bytes) {
  auto body = take(bytes);
  if (!body || take(bytes) != checksum(*body)) {
    return std::nullopt;
  }
  Entries entries;
  while (!body->empty()) {
    auto key = take(*body);
    auto value = take(*body);
    if (!key || !value) {
      return std::nullopt;
    }
    entries.emplace(*key, Bytes(value->begin(), value->end()));
  }
  return entries;
}

Bytes squeeze(const Bytes& value) {
  Bytes out;
  for (size_t i = 0; i < value.size(); ++i) {
    if (value[i] != 0) {
      out.push_back(value[i]);
    } else if (i > 0 && value[i - 1] == 0 && out.back() < UINT8_MAX) {
      ++out.back();
    } else {
      out.push_back(0);
      out.push_back(1);
    }
  }
  return out;
}

Bytes expand(const Bytes& squeezed) {
  Bytes out;
  for (size_t i = 0; i < squeezed.size(); ++i) {
    if (squeezed[i] != 0) {
      out.push_back(squeezed[i]);
    } else {
      out.resize(out.size() + squeezed.at(++i));
    }
  }
  return out;
}

}  // namespace rankgroups
