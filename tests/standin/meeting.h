// How the ranks of a communicator wait for each other and exchange data: by files in $STANDIN_DIR.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

// Adds a line to this rank's log.
void record(const std::string& call);

// One rank's place in a communicator.
struct Seat {
  std::string name;
  int size, rank;
  // How many meetings it has had, which names the next.
  int meetings = 0;
  // A file that is locked from `sit` until `leave`, or until the process ends.
  int presence = -1;

  // By peer, how many messages it has sent and received.
  std::map<int, int> sent = {}, received = {};

  void sit();
  void leave();
  // Whether some process has already had a meeting in this seat.
  bool was_taken() const;
  // Every rank's contribution. Nothing if one has left, or where NCCL would hang, which is logged.
  std::optional<std::vector<std::string>> meet(const std::string& own);

  // For operations on a stream. Each takes its turn now, and returns what does the work without
  // blocking. A `Receipt` gives nothing until the data is there.
  using Delivery = std::function<void(const std::string&)>;
  using Receipt = std::function<std::optional<std::string>()>;
  Delivery next_send(int peer);
  Receipt next_receive(int peer);
  std::pair<Delivery, std::vector<Receipt>> next_meeting();

  // Waits for all ranks that have not left to call it, and leaves. False where NCCL would hang.
  bool part();
};
