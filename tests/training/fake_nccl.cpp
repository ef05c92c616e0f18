// NCCL's calls for two members, in host memory over a Unix socket. As in NCCL, a member whose peer
// has died waits for ever.
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>

struct Id {
  char name[128];
};
struct Group {
  int socket, rank;
};

extern "C" {

int ncclGetUniqueId(Id* id) {
  static int made = 0;
  *id = {};
  return std::sprintf(id->name, "fake-nccl-%d-%d", getpid(), ++made) < 0;
}

int ncclCommInitRank(Group** group, int size, Id id, int rank) {
  sockaddr_un address = {AF_UNIX, {}};
  std::memcpy(address.sun_path + 1, id.name, 100);
  const auto* named = reinterpret_cast<sockaddr*>(&address);
  int own = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (size != 2 || (rank == 0 && (bind(own, named, sizeof address) || listen(own, 1)))) return 1;
  if (rank == 0) own = accept4(own, nullptr, nullptr, SOCK_CLOEXEC);
  while (rank == 1 && connect(own, named, sizeof address)) usleep(1000);
  *group = new Group{own, rank};
  return 0;
}

int ncclBroadcast(const void* from, void* to, size_t count, int type, int root, Group* group,
                  void*) {
  const size_t bytes = count * (type == 7 ? 4 : type == 6 || type == 9 ? 2 : 1);
  size_t theirs = bytes;
  if (group->rank == root)
    return send(group->socket, &bytes, 8, MSG_NOSIGNAL) < 0 ||
           send(group->socket, from, bytes, MSG_NOSIGNAL) < 0;
  while (recv(group->socket, &theirs, 8, MSG_WAITALL) != 8) pause();
  return theirs != bytes || recv(group->socket, to, bytes, MSG_WAITALL) != ssize_t(bytes);
}

int ncclAllReduce(const void* from, void* to, size_t count, int type, int, Group* group, void*) {
  return ncclBroadcast(from, to, count, type, 0, group, nullptr);  // Only zeros are added.
}

int ncclCommAbort(Group* group) { return close(group->socket); }

const char* ncclGetErrorString(int) { return "the members' calls do not match"; }
}
