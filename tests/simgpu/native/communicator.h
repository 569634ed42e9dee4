// A simulated NCCL communicator: sockets between its members, and kernels that fail as NCCL's do.
//
//  - `connect` waits for every member while it holds the mutex that `abort` needs.
//  - A kernel whose peer is gone reports an error, but spins until it is aborted.
//  - An aborted kernel ends as if all were well. It also lets its peers' kernels end, so all of them have garbage.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "streams.h"

namespace sim {

struct Transfer {
  int peer;
  char* bytes;
  size_t size;
};

class Communicator {
 public:
  Communicator(std::string id, int rank, std::vector<int> members, int device);
  ~Communicator();

  void connect();
  void abort();

  // A kernel's part. Returns whether the bytes received are valid.
  bool exchange(const std::vector<Transfer>& sends, const std::vector<Transfer>& receives);

  const c10::Stream stream;
  std::recursive_mutex mutex;
  std::atomic<bool> has_error{false};
  Position last_kernel;  // NCCL runs them in order, whatever their streams, and FSDP2 relies on that

 private:
  void connect_to(int peer, const std::function<void()>& pause);
  void accept_one(const std::function<void()>& pause);
  bool is_released_by_peer();
  void release_peers();

  const std::string id_;
  const int rank_;
  const std::vector<int> members_;
  int listener_ = -1;
  std::map<int, int> sockets_;  // by peer
  bool is_connected_ = false;
  std::atomic<bool> is_aborted_{false};
};

}  // namespace sim
