// Device memory, whose addresses fault on the host, and pinned memory.
#pragma once

#include <ATen/EmptyTensor.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <sys/mman.h>

#include <bit>
#include <cstring>

#include "streams.h"

namespace stand_in {

// As torch's caching allocator: a freed block goes back at once to the stream that made it, unless
// another has been recorded. Memory that is new or free reads as NaN, or as -1.
class DeviceMemory final : public c10::DeviceAllocator {
 public:
  // Addresses lie in a range that cannot be read, and their bytes in the range after it.
  static constexpr size_t kRange = size_t{32} << 30;
  static std::byte* bytes_at(const void* address) {
    return static_cast<std::byte*>(const_cast<void*>(address)) + kRange;
  }

  DeviceMemory()
      : next_(static_cast<std::byte*>(mmap(nullptr, 2 * kRange, PROT_NONE,
                                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0))),
        end_(next_ + kRange) {
    TORCH_CHECK(mprotect(end_, kRange, PROT_READ | PROT_WRITE) == 0, "no room for the stand-in");
  }

  c10::DataPtr allocate(size_t bytes) override {
    const c10::Device device(kType, current_device);
    if (bytes == 0) return {nullptr, nullptr, release, device};
    Queue& queue = Queue::of(current_stream(device));
    const size_t size = std::bit_ceil(std::max<size_t>(bytes, 512));
    const Lock lock(mutex_);
    std::erase_if(in_use_elsewhere_, [&](Block* block) {
      const bool is_free = std::ranges::all_of(block->uses, &Mark::is_reached);
      if (is_free) recycle(*block);
      return is_free;
    });
    std::vector<Block*>& free = free_[{&queue, size}];
    if (free.empty()) {
      TORCH_CHECK_WITH(OutOfMemoryError, size <= static_cast<size_t>(end_ - next_),
                       "the stand-in is out of memory");
      free.push_back(&(blocks_[next_] = {next_, size, &queue}));
      next_ += size;
      std::memset(bytes_at(free[0]->address), 0xFF, bytes);
    }
    Block* block = free.back();
    free.pop_back();
    block->bytes = bytes;
    return {block->address, block->address, release, device};
  }

  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    const Lock lock(mutex_);
    if (data.get() == nullptr || data.get_deleter() != release) return;
    Block* block = &blocks_.at(data.get());
    Queue* queue = &Queue::of(stream);
    if (queue != block->queue && std::ranges::count(block->uses, queue, &Mark::queue) == 0) {
      block->uses.push_back({queue});
    }
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    current_queue(kType).launch([=] { std::memcpy(bytes_at(to), bytes_at(from), bytes); });
  }

  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t /*pool*/) override {}
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override { return {}; }
  void resetAccumulatedStats(c10::DeviceIndex /*device*/) override {}
  void resetPeakStats(c10::DeviceIndex /*device*/) override {}

  static DeviceMemory& instance() {
    static auto* const memory = new DeviceMemory;
    return *memory;
  }

 private:
  struct Block {
    std::byte* address;
    size_t size;
    Queue* queue;
    size_t bytes = 0;
    std::vector<Mark> uses = {};  // by other streams
  };

  static void release(void* address) {
    DeviceMemory& memory = instance();
    const Lock lock(memory.mutex_);
    Block* block = &memory.blocks_.at(address);
    for (Mark& use : block->uses) use = use.queue->end();
    block->uses.empty() ? memory.recycle(*block) : memory.in_use_elsewhere_.push_back(block);
  }

  // The stream's next tensor might overwrite it at once, so the stream itself does.
  void recycle(Block& block) {
    block.uses.clear();
    block.queue->launch([at = bytes_at(block.address), n = block.bytes] { memset(at, 0xFF, n); });
    free_[{block.queue, block.size}].push_back(&block);
  }

  std::mutex mutex_;
  std::byte* next_;
  std::byte* end_;
  std::map<std::pair<Queue*, size_t>, std::vector<Block*>> free_;
  std::map<void*, Block> blocks_;
  std::vector<Block*> in_use_elsewhere_;
};

// A copy that is under way shares in a block, as torch's host allocator has it do by events.
class PinnedMemory final : public c10::Allocator {
 public:
  using Block = std::shared_ptr<std::byte[]>;

  c10::DataPtr allocate(size_t bytes) override {
    const Block block(new std::byte[bytes]);
    std::memset(block.get(), 0xFF, bytes);
    const Lock lock(mutex_);
    blocks_[block.get()] = block;
    const auto release = [](void* address) {
      const Lock lock(mutex_);
      blocks_.erase(address);
    };
    return {block.get(), block.get(), release, at::kCPU};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  // Null for a storage that is not pinned.
  static Block block_at(const void* storage) {
    const Lock lock(mutex_);
    const auto found = blocks_.find(storage);
    return found == blocks_.end() ? nullptr : found->second;
  }

 private:
  static inline std::mutex mutex_;
  static inline auto& blocks_ = *new std::map<const void*, Block>;
};

// A CPU tensor with the geometry of `x`, on `storage`.
inline at::Tensor shaped_like(const at::Tensor& x, c10::Storage storage, int64_t offset) {
  at::Tensor result = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), x.dtype());
  result.unsafeGetTensorImpl()->set_sizes_and_strides(x.sizes(), x.strides(), offset);
  result._set_conj(x.is_conj());
  result._set_neg(x.is_neg());
  return result;
}

// Gives a tensor that is copied on write its own memory.
inline void before_writing(const at::Tensor& x) { std::ignore = x.mutable_data_ptr(); }

// How a kernel sees a tensor of the device, or a pinned one. It does not keep the memory.
inline at::Tensor as_on_device(const at::Tensor& x) {
  const void* start = x.storage().data();
  void* bytes =
      x.is_cpu() || start == nullptr ? const_cast<void*>(start) : DeviceMemory::bytes_at(start);
  c10::Storage storage({}, x.storage().nbytes(), c10::DataPtr(bytes, at::kCPU));
  return shaped_like(x, std::move(storage), x.storage_offset());
}

}  // namespace stand_in
