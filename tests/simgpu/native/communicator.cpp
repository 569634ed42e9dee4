#include "communicator.h"

#include <c10/util/Exception.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <chrono>
#include <cstring>
#include <deque>
#include <thread>

namespace sim {
namespace {

using Clock = std::chrono::steady_clock;
using Pending = std::map<int, std::deque<Transfer>>;  // by peer

constexpr int kPollMs = 10;

int new_socket(int flags = 0) {
  return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | flags, 0);
}

struct Address {
  sockaddr_un name{AF_UNIX};

  Address(const std::string& id, int rank) {
    snprintf(name.sun_path + 1, sizeof name.sun_path - 1, "simnccl-%s-%d", id.c_str(), rank);
  }

  bool bind_to(int socket) const {
    return bind(socket, reinterpret_cast<const sockaddr*>(&name), sizeof name) == 0;
  }

  bool dial(int socket) const {
    return connect(socket, reinterpret_cast<const sockaddr*>(&name), sizeof name) == 0;
  }
};

Pending by_peer(const std::vector<Transfer>& transfers) {
  Pending pending;
  for (auto& transfer : transfers) {
    if (transfer.size) {
      pending[transfer.peer].push_back(transfer);
    }
  }
  return pending;
}

enum class Progress { kDone, kBlocked, kBroken };

Progress advance(int socket, std::deque<Transfer>& transfers, bool is_sending) {
  while (!transfers.empty()) {
    auto& transfer = transfers.front();
    ssize_t moved = is_sending ? send(socket, transfer.bytes, transfer.size, MSG_DONTWAIT | MSG_NOSIGNAL)
                               : recv(socket, transfer.bytes, transfer.size, MSG_DONTWAIT);
    if (moved <= 0) {
      return moved < 0 && errno == EAGAIN ? Progress::kBlocked : Progress::kBroken;
    }
    transfer.bytes += moved;
    transfer.size -= moved;
    if (!transfer.size) {
      transfers.pop_front();
    }
  }
  return Progress::kDone;
}

}  // namespace

Communicator::Communicator(std::string id, int rank, std::vector<int> members, int device)
    : stream(new_stream(device)), id_(std::move(id)), rank_(rank), members_(std::move(members)) {}

Communicator::~Communicator() {
  close(listener_);
  for (auto [peer, socket] : sockets_) {
    close(socket);
  }
}

void Communicator::connect() {
  std::lock_guard lock(mutex);
  TORCH_CHECK_WITH(DistBackendError, !is_aborted_, "NCCL communicator was aborted on rank ", rank_, ". ");
  if (is_connected_) {
    return;
  }
  auto deadline = Clock::now() + std::chrono::seconds(setting("TORCH_NCCL_NONBLOCKING_TIMEOUT", 1800));
  auto pause = [&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
    TORCH_CHECK_WITH(DistBackendError, Clock::now() < deadline, "NCCL timeout in: waitReady");
  };
  listener_ = new_socket(SOCK_NONBLOCK);
  TORCH_CHECK(Address(id_, rank_).bind_to(listener_), "the simulated NCCL can't listen: ", strerror(errno));
  listen(listener_, SOMAXCONN);
  for (int peer : members_) {
    if (peer < rank_) {
      connect_to(peer, pause);
    } else if (peer > rank_) {
      accept_one(pause);
    }
  }
  if (int delay_ms = setting("SIMGPU_CONNECT_MS", 0)) {
    std::this_thread::sleep_for(std::chrono::milliseconds(delay_ms));
    count("slow connections");
  }
  is_connected_ = true;
  count("communicators");
}

void Communicator::connect_to(int peer, const std::function<void()>& pause) {
  sockets_[peer] = new_socket();
  while (!Address(id_, peer).dial(sockets_[peer])) {
    pause();
  }
  send(sockets_[peer], &rank_, sizeof rank_, MSG_NOSIGNAL);
}

void Communicator::accept_one(const std::function<void()>& pause) {
  while (true) {
    int socket = accept4(listener_, nullptr, nullptr, SOCK_CLOEXEC);
    int peer;
    if (socket >= 0 && read(socket, &peer, sizeof peer) == sizeof peer) {
      sockets_[peer] = socket;
      return;
    }
    close(socket);
    pause();
  }
}

void Communicator::abort() {
  std::lock_guard lock(mutex);
  is_aborted_ = true;
}

bool Communicator::exchange(const std::vector<Transfer>& sends, const std::vector<Transfer>& receives) {
  Pending outgoing = by_peer(sends);
  Pending incoming = by_peer(receives);
  for (size_t index = 0; index < incoming[rank_].size(); index++) {
    auto& own = incoming[rank_][index];
    memmove(own.bytes, outgoing[rank_].at(index).bytes, own.size);
  }
  incoming.erase(rank_);
  outgoing.erase(rank_);
  for (auto& transfer : receives) {
    count("bytes from peers", transfer.peer == rank_ ? 0 : transfer.size);
  }

  while (!is_aborted_) {
    std::vector<pollfd> blocked;
    bool is_done = true;
    for (bool is_sending : {true, false}) {
      for (auto& [peer, transfers] : is_sending ? outgoing : incoming) {
        auto progress = advance(sockets_.at(peer), transfers, is_sending);
        is_done &= progress == Progress::kDone;
        if (progress == Progress::kBlocked) {
          blocked.push_back({sockets_.at(peer), short(is_sending ? POLLOUT : POLLIN)});
        } else if (progress == Progress::kBroken) {
          has_error = true;
        }
      }
    }
    if (is_done) {
      return true;
    }
    if (is_released_by_peer()) {
      return false;
    }
    poll(blocked.data(), blocked.size(), kPollMs);
  }
  release_peers();
  return false;
}

// In NCCL an aborted kernel stops waiting, but still tells its neighbours that their data has come. Here it tells them
// with one more connection to their listeners.
void Communicator::release_peers() {
  for (auto [peer, connected] : sockets_) {
    int socket = new_socket(SOCK_NONBLOCK);
    Address(id_, peer).dial(socket);
    close(socket);
  }
}

bool Communicator::is_released_by_peer() {
  pollfd listener{listener_, POLLIN};
  return poll(&listener, 1, 0) > 0;
}

}  // namespace sim
