#include "bundle.h"

namespace rankgroups {
namespace {

// A field is its length as four little-endian bytes, then its content. A bundle is two fields:
// the body and its checksum. The body is a field for each key and each value, squeezed.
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

// Most of a socket address is padding, so a run of zeros becomes one zero and the run's length.
std::string squeeze(std::string_view bytes) {
  std::string out;
  while (!bytes.empty()) {
    const auto zeros = std::min({bytes.find_first_not_of('\0'), bytes.size(), size_t{255}});
    out.push_back(bytes[0]);
    if (zeros > 0) {
      out.push_back(static_cast<char>(zeros));
    }
    bytes.remove_prefix(std::max(zeros, size_t{1}));
  }
  return out;
}

std::string expand(std::string_view bytes) {
  std::string out;
  for (size_t zero; (zero = bytes.find('\0')) != bytes.npos && zero + 1 < bytes.size();) {
    out.append(bytes.substr(0, zero)).append(static_cast<uint8_t>(bytes[zero + 1]), '\0');
    bytes.remove_prefix(zero + 2);
  }
  return out.append(bytes);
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
    body = squeeze(body);
    put(bundle, body);
    put(bundle, checksum(body));
  }
  return bundle;
}

std::optional<Entries> unpack(std::string_view bytes) {
  const auto squeezed = take(bytes);
  if (!squeezed || take(bytes) != checksum(*squeezed)) {
    return std::nullopt;
  }
  const auto expanded = expand(*squeezed);
  Entries entries;
  for (std::string_view body = expanded; !body.empty();) {
    auto key = take(body);
    auto value = take(body);
    if (!key || !value) {
      return std::nullopt;
    }
    entries.emplace(*key, Bytes(value->begin(), value->end()));
  }
  return entries;
}

}  // namespace rankgroups
