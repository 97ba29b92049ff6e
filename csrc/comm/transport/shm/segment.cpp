#include "comm/transport/shm/segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <system_error>
#include <utility>

#include "layout/errors.h"

namespace anyshard::shm {
namespace {

constexpr int kSeals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;

void require(bool ok, const char* what, int error = errno) {
  if (!ok) throw std::system_error(error, std::generic_category(), what);
}

int checked(int result, const char* what) {
  require(result >= 0, what);
  return result;
}

void require_label(const std::string& path, const std::string& label) {
  std::array<char, 320> target{};
  checked(static_cast<int>(readlink(path.c_str(), target.data(), target.size() - 1)),
          "looking for the first rank's segment in /proc");
  require(target.data() == text("/memfd:", label, " (deleted)"),
          "the first rank is on another host or in another PID namespace", ESRCH);
}

// Memory is reserved before it is mapped, and its size sealed, so that touching a page can never
// raise SIGBUS.
void allocate(int fd, int64_t offset, int64_t bytes) {
  int error = EINTR;
  while (error == EINTR) error = posix_fallocate(fd, offset, bytes);
  require(error == 0, "reserving shared memory", error);
}

std::byte* mapped(int fd, int64_t offset, int64_t bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, offset);
  require(data != MAP_FAILED, "mapping shared memory");
  return static_cast<std::byte*>(data);
}

struct flock byte_of(int64_t rank) {
  struct flock lock{};
  lock.l_type = F_WRLCK;
  lock.l_whence = SEEK_SET;
  lock.l_start = rank;
  lock.l_len = 1;
  return lock;
}

}  // namespace

std::shared_ptr<Segment> Segment::create(const std::string& label, int64_t bytes, int64_t spare) {
  auto segment = std::make_shared<Segment>(
      checked(memfd_create(label.c_str(), MFD_CLOEXEC | MFD_ALLOW_SEALING), "memfd_create"));
  checked(fchmod(segment->fd_, S_IRUSR | S_IWUSR), "fchmod");
  allocate(segment->fd_, 0, bytes);
  checked(ftruncate(segment->fd_, bytes + spare), "sizing shared memory");
  checked(fcntl(segment->fd_, F_ADD_SEALS, kSeals), "sealing shared memory");
  segment->map(bytes);
  return segment;
}

std::shared_ptr<Segment> Segment::open(const std::string& label, int64_t bytes, int pid, int fd,
                                       int64_t spare) {
  const std::string path = text("/proc/", pid, "/fd/", fd);
  require_label(path, label);  // before opening: it could be any file of an unrelated process
  auto segment = std::make_shared<Segment>(
      checked(::open(path.c_str(), O_RDWR | O_CLOEXEC), "opening the first rank's segment"));
  require_label(text("/proc/self/fd/", segment->fd_), label);
  struct stat status{};
  checked(fstat(segment->fd_, &status), "fstat");
  const int seals = checked(fcntl(segment->fd_, F_GET_SEALS), "reading the segment's seals");
  require(status.st_size == bytes + spare && (seals & kSeals) == kSeals,
          "the first rank's segment has another size or is not sealed", EINVAL);
  segment->map(bytes);
  return segment;
}

void Segment::map(int64_t bytes) {
  data_ = mapped(fd_, 0, bytes);
  bytes_ = bytes;
}

std::shared_ptr<std::byte> Segment::reserve(int64_t offset, int64_t bytes) const {
  allocate(fd_, offset, bytes);
  return {mapped(fd_, offset, bytes), [bytes](std::byte* data) { munmap(data, bytes); }};
}

Segment::~Segment() {
  if (data_ != nullptr) munmap(data_, bytes_);
  close_file();
}

void Segment::close_file() {
  if (fd_ >= 0) close(std::exchange(fd_, -1));
}

void Segment::claim(int64_t rank) const {
  struct flock lock = byte_of(rank);
  checked(fcntl(fd_, F_SETLK, &lock), "locking this rank's byte");
}

bool Segment::is_claimed(int64_t other_rank) const {
  struct flock lock = byte_of(other_rank);
  return fcntl(fd_, F_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

}  // namespace anyshard::shm
