#include "dispatch/writes.h"

#include <unordered_map>

namespace anyshard::dispatch {
namespace {

struct Watched {
  // While this is held, no other storage can get the same address.
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  int64_t writes = 0;
};

// The GIL guards it.
auto& watched_storages() {
  static auto* const map = new std::unordered_map<const c10::StorageImpl*, Watched>;
  return *map;
}

// Each time that their number has doubled.
void forget_freed_storages() {
  static size_t limit = 0;
  if (watched_storages().size() <= limit) return;
  std::erase_if(watched_storages(), [](const auto& item) { return item.second.storage.expired(); });
  limit = 64 + (2 * watched_storages().size());
}

}  // namespace

std::pair<int64_t, int64_t> state_of(const at::Tensor& piece) {
  forget_freed_storages();
  const c10::Storage& storage = piece.storage();
  const auto found =
      watched_storages()
          .try_emplace(storage.unsafeGetStorageImpl(), Watched{storage.getWeakStorageImpl()})
          .first;
  return {found->second.writes, piece.is_inference() ? 0 : piece._version()};
}

void count_write(const at::Tensor& piece) {
  if (!piece.has_storage()) return;
  const auto found = watched_storages().find(piece.storage().unsafeGetStorageImpl());
  if (found != watched_storages().end()) ++found->second.writes;
}

}  // namespace anyshard::dispatch
