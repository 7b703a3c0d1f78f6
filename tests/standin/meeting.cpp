#include "meeting.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <chrono>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <thread>
#include <utility>

namespace {

constexpr std::chrono::seconds kPatience{30};

std::string path_of(const std::string& name) { return std::getenv("STANDIN_DIR") + ("/" + name); }

std::string path_of(const Seat& seat, const std::string& topic, int rank) {
  return path_of(seat.name + "." + topic + "." + std::to_string(rank));
}

void publish(const std::string& path, const std::string& bytes) {
  std::ofstream(path + "~", std::ios::binary) << bytes;
  std::filesystem::rename(path + "~", path);
}

bool has_left(const Seat& seat, int rank) {
  const int file = open(path_of(seat, "presence", rank).c_str(), O_RDONLY | O_CLOEXEC);
  const bool is_free = file >= 0 && flock(file, LOCK_SH | LOCK_NB) == 0;
  close(file);
  return is_free;
}

// False if it does not come to hold in time.
bool await(auto condition) {
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) {
      record("hang");
      return false;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return true;
}

std::optional<std::string> read(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  return file ? std::optional((std::ostringstream() << file.rdbuf()).str()) : std::nullopt;
}

std::optional<std::string> read(const Seat& seat, const std::string& topic, int peer) {
  const auto path = path_of(seat, topic, peer);
  await([&] {
    return std::filesystem::exists(path) || has_left(seat, peer) || has_left(seat, seat.rank);
  });
  return read(path);
}

std::string message(int receiver, int number) {
  return "to" + std::to_string(receiver) + "-" + std::to_string(number);
}

}  // namespace

void record(const std::string& call) {
  const char* rank = std::getenv(std::getenv("STANDIN_RANK") ? "STANDIN_RANK" : "RANK");
  std::ofstream(path_of("calls.") + (rank ? rank : "unknown"), std::ios::app) << call << '\n';
}

void Seat::sit() {
  const auto path = path_of(*this, "presence", rank), draft = path + std::to_string(getpid());
  presence = open(draft.c_str(), O_CREAT | O_WRONLY | O_CLOEXEC, 0600);
  flock(presence, LOCK_EX);
  std::filesystem::rename(draft, path);
}

void Seat::leave() {
  if (presence >= 0) {
    close(std::exchange(presence, -1));
  }
}

bool Seat::was_taken() const { return std::filesystem::exists(path_of(*this, "0", rank)); }

std::optional<std::vector<std::string>> Seat::meet(const std::string& own) {
  const auto topic = std::to_string(meetings++);
  publish(path_of(*this, topic, rank), own);
  std::vector<std::string> all;
  for (int peer = 0; peer < size; ++peer) {
    const auto bytes = read(*this, topic, peer);
    if (!bytes) {
      return std::nullopt;
    }
    all.push_back(*bytes);
  }
  return all;
}

Seat::Delivery Seat::next_send(int peer) {
  return std::bind_front(publish, path_of(*this, message(peer, sent[peer]++), rank));
}

Seat::Receipt Seat::next_receive(int peer) {
  return [path = path_of(*this, message(rank, received[peer]++), peer)] { return read(path); };
}

std::pair<Seat::Delivery, std::vector<Seat::Receipt>> Seat::next_meeting() {
  const auto topic = std::to_string(meetings++);
  std::vector<Receipt> all;
  for (int peer = 0; peer < size; ++peer) {
    all.push_back([path = path_of(*this, topic, peer)] { return read(path); });
  }
  return {std::bind_front(publish, path_of(*this, topic, rank)), all};
}

bool Seat::part() {
  leave();
  for (int peer = 0; peer < size; ++peer) {
    if (!await([&] { return has_left(*this, peer); })) {
      return false;
    }
  }
  return true;
}
