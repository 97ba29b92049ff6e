// Memory that the ranks of one host share. It is a memfd: it needs no /dev/shm, and has no name
// that a killed job could leave behind.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

namespace anyshard::shm {

class Segment {
 public:
  // Both throw std::system_error. `label` is unique, so finding it proves that `pid` and `fd` mean
  // here what they meant to the rank that made the segment. The `spare` bytes follow the others,
  // and take no memory until they are reserved.
  static std::shared_ptr<Segment> create(const std::string& label, int64_t bytes,
                                         int64_t spare = 0);
  static std::shared_ptr<Segment> open(const std::string& label, int64_t bytes, int pid, int fd,
                                       int64_t spare = 0);

  explicit Segment(int fd) : fd_(fd) {}
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment();

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] int64_t size() const { return bytes_; }
  [[nodiscard]] int fd() const { return fd_; }
  // Keeps only the mapping, for a segment that all ranks have opened and that has no locks.
  void close_file();

  // Maps some of the spare bytes, from the start of a page. Any rank may, at any time.
  [[nodiscard]] std::shared_ptr<std::byte> reserve(int64_t offset, int64_t bytes) const;

  // Each rank locks one byte, which the kernel unlocks when the process dies. Forked workers do
  // not inherit an F_SETLK lock, but closing any descriptor of the file drops it: open it once.
  void claim(int64_t rank) const;
  [[nodiscard]] bool is_claimed(int64_t other_rank) const;

 private:
  void map(int64_t bytes);

  int fd_;
  std::byte* data_ = nullptr;
  int64_t bytes_ = 0;
};

}  // namespace anyshard::shm
