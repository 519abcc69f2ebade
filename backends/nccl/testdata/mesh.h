// The connections of a communicator: Unix sockets with abstract names, which leave nothing behind.
#pragma once

#include <errno.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <vector>

#include "common.h"

namespace {

struct Transfer {
  int peer, channel;
  bool is_send;
  char *data;
  size_t size;
};

// Each pair of ranks has a socket for each channel. kRing has only the greetings that stand for
// connecting the algorithm of large collectives.
enum { kCollectives, kUpward, kDownward, kRing, kChannels };

class Mesh {
 public:
  static constexpr int kDone = -1, kAborted = -2;

  ~Mesh() {
    for (int socket : sockets_) close(socket);
  }

  // Waits for every rank, whether or not it is alive.
  int connect(uint64_t id, int rank, int size, const Flag &aborted) {
    sockets_.assign(size * kChannels, -1);
    int listener = open();
    sockaddr_un own = address(id, rank);
    bool well = bind(listener, (sockaddr *)&own, sizeof own) == 0 && listen(listener, 1024) == 0;
    for (int i = 0; well && i < rank * kChannels; i++) {
      sockaddr_un other = address(id, i / kChannels);
      int socket = sockets_[i] = open(), place = rank * kChannels + i % kChannels;
      auto dial = [&] { return ::connect(socket, (sockaddr *)&other, sizeof other) == 0; };
      well = await(aborted, dial) && send(socket, &place, sizeof place, MSG_NOSIGNAL) > 0;
    }
    for (int i = (rank + 1) * kChannels; well && i < size * kChannels; i++) {
      int socket = -1, place;
      auto answer = [&] { return (socket = accept4(listener, nullptr, nullptr, kFlags)) >= 0; };
      auto hear = [&] { return recv(socket, &place, sizeof place, 0) > 0; };
      if ((well = await(aborted, answer) && await(aborted, hear))) {
        forbid(place >= size * kChannels || sockets_[place] >= 0,
               "the ranks disagree on who they are");
        sockets_[place] = socket;
      } else {
        close(socket);
      }
    }
    close(listener);
    return well ? apiSuccess : warn(kSystemError, "Could not connect the ranks");
  }

  // Runs transfers side by side, but in order where they use one socket in one direction.
  // Returns kDone, kAborted, or a peer that has gone, and leaves in `transfers` what has not moved.
  int run(std::vector<Transfer> &transfers, const Flag &aborted) const {
    while (!aborted) {
      std::vector<pollfd> blocked;
      std::vector<char> busy(2 * sockets_.size());
      for (Transfer &t : transfers) {
        int index = t.peer * kChannels + t.channel, socket = sockets_[index];
        if (t.size == 0 || busy[2 * index + t.is_send]) continue;
        ssize_t moved = t.is_send ? send(socket, t.data, t.size, MSG_NOSIGNAL)
                                  : recv(socket, t.data, t.size, 0);
        forbid(moved < 0 && errno == EFAULT, "a buffer is not in the device's memory");
        if (moved == 0 || (moved < 0 && errno != EAGAIN)) return t.peer;
        if (moved > 0) t.data += moved, t.size -= moved;
        if (t.size == 0) continue;
        busy[2 * index + t.is_send] = true;
        blocked.push_back({socket, short(t.is_send ? POLLOUT : POLLIN), 0});
      }
      if (blocked.empty()) return kDone;
      poll(blocked.data(), blocked.size(), 5);
    }
    return kAborted;
  }

  // Sends what has not been sent, as far as that needs no waiting. NCCL's protocol for small
  // messages still copies them after an abort. That for large ones does not, so those are junk.
  void feign(const std::vector<Transfer> &transfers) const {
    for (const Transfer &t : transfers) {
      if (!t.is_send || t.size == 0) continue;
      std::vector<char> junk(t.size, 0x5b);
      send(sockets_[t.peer * kChannels + t.channel], t.size <= kSmall ? t.data : junk.data(),
           t.size, MSG_NOSIGNAL);
    }
  }

  void hang_up() const {
    for (int socket : sockets_) shutdown(socket, SHUT_RDWR);
  }

 private:
  static constexpr size_t kSmall = 16;
  static constexpr int kFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

  static int open() { return socket(AF_UNIX, SOCK_STREAM | kFlags, 0); }

  static sockaddr_un address(uint64_t id, int rank) {
    sockaddr_un name = {AF_UNIX, {}};
    snprintf(name.sun_path + 1, sizeof name.sun_path - 1, "gpusim-nccl-%lx-%d", id, rank);
    return name;
  }

  std::vector<int> sockets_;
};

}  // namespace
