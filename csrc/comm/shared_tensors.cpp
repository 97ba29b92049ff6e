#include "comm/shared_tensors.h"

#include <ATen/ATen.h>
#include <c10/core/CPUAllocator.h>

#include <thread>

#include "comm/faults.h"
#include "comm/transport/shm/waiting.h"

namespace anyshard {
namespace {

// Holds one part of a SharedSum. A rank holds one at a time, so there is no deadlock.
class PartLock {
 public:
  PartLock(Group& group, int64_t& word, int64_t step) : word_(word), step_(step) {
    const auto start = shm::Clock::now();
    auto checked = start;
    while (((before_ = word_.fetch_or(1, std::memory_order_acquire)) & 1) != 0) {
      std::this_thread::yield();
      if (shm::Clock::now() - checked < Patience::kCheckEvery) continue;
      checked = shm::Clock::now();
      group.check_while_waiting();
      for (int64_t rank = 0; rank < group.size(); ++rank) {
        if (rank != group.rank() && group.has_lost(rank)) throw rank_is_gone(rank);
      }
      if (checked - start > group.timeout()) throw missed_the_timeout("a rank", group.timeout());
    }
  }
  PartLock(const PartLock&) = delete;
  PartLock& operator=(const PartLock&) = delete;
  ~PartLock() { word_.store(2 * step_, std::memory_order_release); }

  [[nodiscard]] bool is_first() const { return before_ != 2 * step_; }

 private:
  std::atomic_ref<int64_t> word_;
  int64_t step_;
  int64_t before_ = 0;
};

}  // namespace

at::Tensor tensor_in(const std::shared_ptr<shm::Segment>& segment, int64_t offset, int64_t count,
                     at::ScalarType dtype) {
  const int64_t bytes = count * static_cast<int64_t>(at::elementSize(dtype));
  TORCH_CHECK(offset >= 0 && count >= 0 && offset + bytes <= segment->size(),
              "this tensor does not fit in its shared memory");
  using Owner = std::shared_ptr<shm::Segment>;
  const auto release = [](void* owner) { delete static_cast<Owner*>(owner); };
  c10::DataPtr data(segment->data() + offset, new Owner(segment), release, at::kCPU);
  const c10::Storage storage({}, bytes, std::move(data), c10::GetCPUAllocator(),
                             /*resizable=*/true);
  return at::empty({0}, at::TensorOptions(at::kCPU).dtype(dtype)).set_(storage, 0, {count});
}

bool move_storage(const at::Tensor& x, const at::Tensor& place) {
  const c10::Storage& storage = x.storage();
  if (!storage.resizable() || !x.is_contiguous() || storage.nbytes() != x.nbytes()) return false;
  TORCH_CHECK(place.storage().nbytes() == x.nbytes(), "a storage cannot change its size here");
  storage.set_data_ptr_noswap(place.storage().set_data_ptr({nullptr, at::kCPU}));
  place.storage().set_nbytes(0);
  return true;
}

SharedSum::SharedSum(std::shared_ptr<Group> group, at::Tensor words, std::vector<at::Tensor> parts)
    : group_(std::move(group)), words_(std::move(words)), parts_(std::move(parts)) {
  TORCH_CHECK(words_.numel() == group_->size() && std::ssize(parts_) == group_->size(),
              "a shared sum needs a word and a part for each rank");
}

void SharedSum::add(int64_t step, const std::vector<at::Tensor>& terms, double scale,
                    const std::vector<at::Tensor>& rows) const {
  const at::NoGradGuard below_autograd;
  // Each rank starts with its own part, so ranks that keep in step never meet at one.
  for (int64_t i = 0; i < group_->size(); ++i) {
    const int64_t owner = (group_->rank() + i) % group_->size();
    at::Tensor part = parts_[owner];
    const at::Tensor& term = terms.at(owner);
    const PartLock lock(*group_, words_.mutable_data_ptr<int64_t>()[owner], step);
    if (!rows.empty()) {
      if (lock.is_first()) part.zero_();
      part.index_add_(0, rows.at(owner), term.to(part.dtype()), scale);
    } else if (!lock.is_first()) {
      part.add_(term, scale);
    } else if (term.dtype() == part.dtype()) {
      at::mul_out(part, term, scale);
    } else {
      part.copy_(term).mul_(scale);
    }
  }
}

}  // namespace anyshard
