#include "kernels/output.h"

#include <ATen/EmptyTensor.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>

#include <array>
#include <atomic>
#include <cstdlib>
#include <memory>

namespace anyshard {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;

// The context of a large tensor's DataPtr.
class Mapping {
 public:
  // One spare huge page lets the data start on a boundary. What is never touched costs nothing.
  explicit Mapping(size_t capacity)
      : capacity_(capacity),
        base_(mmap(nullptr, capacity + kHugePage, PROT_READ | PROT_WRITE,
                   MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
    TORCH_CHECK_WITH(OutOfMemoryError, base_ != MAP_FAILED, "anyshard could not allocate ",
                     capacity, " bytes for a result");
    madvise(data(), capacity, MADV_HUGEPAGE);  // only advice: it may be refused
  }
  ~Mapping() { munmap(base_, capacity_ + kHugePage); }
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  [[nodiscard]] size_t capacity() const { return capacity_; }
  [[nodiscard]] void* data() const {
    return static_cast<char*>(base_) + (-reinterpret_cast<uintptr_t>(base_) % kHugePage);
  }

 private:
  size_t capacity_;
  void* base_;
};

// Freed mappings, newest first. It takes no lock, so a process may fork at any moment.
class Cache {
 public:
  std::unique_ptr<Mapping> take(size_t capacity) {
    for (auto& slot : slots_) {
      Mapping* found = slot.exchange(nullptr);
      if (found != nullptr && found->capacity() >= capacity &&
          found->capacity() <= capacity + (capacity / 8)) {
        return std::unique_ptr<Mapping>(found);
      }
      delete slot.exchange(found);
    }
    return std::make_unique<Mapping>(capacity);
  }

  void give(std::unique_ptr<Mapping> mapping) {
    size_t room = limit_;
    if (mapping->capacity() > room) return;
    for (auto& slot : slots_) {
      if (mapping == nullptr || mapping->capacity() > room) {
        mapping.reset(slot.exchange(nullptr));
        if (mapping == nullptr || mapping->capacity() > room) continue;
      }
      room -= mapping->capacity();
      mapping.reset(slot.exchange(mapping.release()));
    }
  }

 private:
  static size_t read_limit() {
    const char* mib = std::getenv("ANYSHARD_CACHE_MIB");  // NOLINT(concurrency-mt-unsafe)
    if (mib == nullptr || *mib == '\0') return size_t{256} << 20;
    char* end = nullptr;
    const long value = std::strtol(mib, &end, 10);
    TORCH_CHECK_VALUE(*end == '\0' && value >= 0 && value < (1L << 40),
                      "ANYSHARD_CACHE_MIB must be a whole number of MiB, but it is \"", mib, "\"");
    return static_cast<size_t>(value) << 20;
  }

  size_t limit_ = read_limit();
  std::array<std::atomic<Mapping*>, 4> slots_{};
};

Cache& cache() {
  static Cache instance;  // trivially destructible: tensors may outlive static destructors
  return instance;
}

struct OutputAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    if (bytes < kHugePage) return c10::GetCPUAllocator()->allocate(bytes);
    Mapping* mapping = cache().take(round_up(static_cast<int64_t>(bytes), kHugePage)).release();
    const auto release = [](void* context) {
      cache().give(std::unique_ptr<Mapping>(static_cast<Mapping*>(context)));
    };
    return {mapping->data(), mapping, release, at::kCPU};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

}  // namespace

at::Tensor new_output(at::IntArrayRef shape, at::ScalarType dtype, at::Device device) {
  if (!device.is_cpu()) return at::empty(shape, at::TensorOptions(device).dtype(dtype));
  static auto* const allocator = new OutputAllocator;
  return at::detail::empty_generic(shape, allocator, c10::DispatchKeySet(c10::DispatchKey::CPU),
                                   dtype, std::nullopt);
}

at::Tensor output_for(const at::Tensor& result) {
  if (!is_plain(result)) {
    at::assert_no_internal_overlap(result);
    return new_output(result.sizes(), result.scalar_type(), result.device());
  }
  std::ignore = result.mutable_data_ptr();  // gives a copy-on-write tensor memory of its own
  return result;
}

}  // namespace anyshard
