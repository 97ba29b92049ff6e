#include "dispatch/writes.h"

#include <unordered_map>

#include "kernels/indices.h"
#include "kernels/tracers.h"

namespace anyshard::dispatch {
namespace {

struct Watched {
  // While this is held, no other storage can get the same address.
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  int64_t writes = 0;
  bool is_handed_out = false;
};

// The GIL guards it.
auto& watched_storages() {
  static auto* const map = new std::unordered_map<const c10::StorageImpl*, Watched>;
  return *map;
}

// Drops the entries of freed storages, each time that the table has doubled in size.
void forget_freed_storages() {
  static size_t limit = 0;
  if (watched_storages().size() <= limit) return;
  std::erase_if(watched_storages(), [](const auto& item) { return item.second.storage.expired(); });
  limit = 64 + (2 * watched_storages().size());
}

Watched& watched(const at::Tensor& piece) {
  forget_freed_storages();
  const c10::Storage& storage = piece.storage();
  return watched_storages()
      .try_emplace(storage.unsafeGetStorageImpl(), Watched{storage.getWeakStorageImpl()})
      .first->second;
}

Watched* if_watched(const at::Tensor& piece) {
  if (!piece.has_storage()) return nullptr;
  const auto found = watched_storages().find(piece.storage().unsafeGetStorageImpl());
  return found == watched_storages().end() ? nullptr : &found->second;
}

}  // namespace

std::pair<int64_t, int64_t> state_of(const at::Tensor& piece) {
  return {watched(piece).writes, piece.is_inference() ? 0 : piece._version()};
}

uint64_t content_of(const at::Tensor& piece) {
  static uint64_t unread = 0;  // a piece that the host must not read counts as changed each time
  if (!is_handed_out(piece) || piece.is_meta()) return 0;
  return piece.is_cpu() && !is_traced() ? checksum_of(piece, 0) | 1 : ++unread;
}

void count_write(const at::Tensor& piece) {
  if (Watched* found = if_watched(piece)) ++found->writes;
}

void hand_out(const at::Tensor& piece) {
  if (piece.has_storage()) watched(piece).is_handed_out = true;
}

bool is_handed_out(const at::Tensor& piece) {
  const Watched* found = if_watched(piece);
  return found != nullptr && found->is_handed_out;
}

}  // namespace anyshard::dispatch
