// What NCCL itself does. Gloo carries the bytes, on the thread of the stream.
//
// Where NCCL would hang, this fails at the group's timeout. Where launches do not match, NCCL would
// hang or mix up their data, and this fails at once.
#pragma once

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <set>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "memory.h"

namespace stand_in {

using BackendPtr = c10::intrusive_ptr<c10d::Backend>;
using StorePtr = c10::intrusive_ptr<c10d::Store>;
using Timeout = std::chrono::milliseconds;

// The module sets it.
inline auto& connect_gloo = *new std::function<BackendPtr(StorePtr, int rank, int size)>;

// Both ends must give the same label and as many bytes.
struct Message {
  int peer;
  std::string label;
  at::Tensor bytes;
};

// Messages that travel together, as those of one kernel of NCCL's do.
struct Batch {
  std::vector<Message> sent, received;
  std::vector<std::function<void()>> afterwards;
  std::set<std::string> connections;  // as "kind source target"
};

class Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  // As ncclCommInitRank, it returns once all its ranks have called it.
  Communicator(StorePtr store, int rank, int size, c10::Device device, Timeout timeout)
      : store_(std::move(store)), rank_(rank), stream_(pooled_stream(device)) {
    const char* host = std::getenv("NCCL_HOSTID");
    store_->set(c10::str("rank ", rank), c10::str(device, " of host ", host ? host : ""));
    std::map<std::string, int> ranks;
    for (int peer = 0; peer < size; ++peer) {
      await(c10::str("rank ", peer), timeout,
            c10::str("rank ", peer, " to make the communicator too"));
      const auto [other, is_new] = ranks.emplace(store_->get_to_str(c10::str("rank ", peer)), peer);
      TORCH_CHECK_WITH(DistBackendError, is_new, "Duplicate GPU detected: rank ", other->second,
                       " and rank ", peer, " are both on ", other->first);
    }
    if (size > 1) gloo_ = connect_gloo(store_, rank, size);
  }

  [[nodiscard]] c10::Stream stream() const { return stream_; }
  [[nodiscard]] Mark last() const { return last_; }

  // A communicator's launches run in their order, whichever streams they are on. A connection is
  // made at its first use, and the host is held until the other end has got there too.
  void launch(Batch batch, c10::Stream stream, Timeout timeout) {
    std::erase_if(batch.connections, [&](auto& name) { return !connections_.insert(name).second; });
    for (const std::string& name : batch.connections) {
      if (store_->add(name, 1) == 2) store_->set(name + " is made", "");
    }
    for (const std::string& name : batch.connections) {
      await(name + " is made", timeout, c10::str("the other end of the first ", name));
    }
    Queue& queue = Queue::of(stream);
    queue.follow(last_);
    queue.launch([self = shared_from_this(), batch = std::move(batch), timeout] {
      self->exchange(batch, timeout);
      for (const auto& step : batch.afterwards) step();
    });
    last_ = queue.end();
  }

 private:
  static constexpr int64_t kLabel = 128, kMostInline = 8192;

  void await(const std::string& key, Timeout timeout, const std::string& what) const {
    for (const auto end = Clock::now() + timeout; !store_->check({key});) {
      TORCH_CHECK_WITH(DistBackendError, Clock::now() < end, "NCCL would hang: rank ", rank_,
                       " holds the host, and waits for ", what);
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }

  static std::string label_of(const Message& x) {
    return c10::str(x.label, " of ", x.bytes.numel(), " bytes");
  }

  // A send ends only once its receive runs, as a large one of NCCL's does.
  void exchange(const Batch& batch, Timeout timeout) const {
    std::vector<c10::intrusive_ptr<c10d::Work>> works;
    const auto post = [&](auto how, const at::Tensor& bytes, int peer, int tag) {
      std::vector<at::Tensor> one{bytes};
      return ((*gloo_).*how)(one, peer, tag);
    };
    const auto wait = [&](c10d::Work& work) {
      try {
        work.wait(timeout);
      } catch (const std::exception& error) {
        TORCH_CHECK(false, "NCCL would hang: no other rank matches a launch of rank ", rank_, ": ",
                    error.what());
      }
    };
    std::deque<at::Tensor> to_itself;
    for (const Message& x : batch.sent) {
      const bool fits = x.peer == rank_ || x.bytes.numel() <= kMostInline;
      const at::Tensor envelope = at::zeros({kLabel + (fits ? x.bytes.numel() : 0)}, at::kByte);
      label_of(x).copy(static_cast<char*>(envelope.mutable_data_ptr()), kLabel - 1);
      if (fits) envelope.slice(0, kLabel).copy_(x.bytes);
      if (x.peer == rank_) {
        to_itself.push_back(envelope);
        continue;
      }
      works.push_back(post(&c10d::Backend::send, envelope, x.peer, 0));
      if (!fits) works.push_back(post(&c10d::Backend::send, x.bytes.clone(), x.peer, 1));
    }
    std::vector<std::pair<at::Tensor, c10::intrusive_ptr<c10d::Work>>> envelopes;
    for (const Message& x : batch.received) {
      if (x.peer == rank_) {
        TORCH_CHECK(!to_itself.empty(), "NCCL would hang: a rank receives from itself alone");
        envelopes.emplace_back(to_itself.front(), nullptr);
        to_itself.pop_front();
      } else {
        const at::Tensor room = at::empty({kLabel + kMostInline}, at::kByte);
        envelopes.emplace_back(room, post(&c10d::Backend::recv, room, x.peer, 0));
      }
    }
    for (size_t i = 0; i < envelopes.size(); ++i) {
      const auto& [envelope, work] = envelopes[i];
      const Message& x = batch.received[i];
      if (work) wait(*work);
      const std::string theirs(static_cast<const char*>(envelope.const_data_ptr()));
      TORCH_CHECK(theirs == label_of(x), "the launches do not match: rank ", x.peer, " runs ",
                  theirs, ", and rank ", rank_, " runs ", label_of(x));
      if (!work || x.bytes.numel() <= kMostInline) {
        x.bytes.copy_(envelope.narrow(0, kLabel, x.bytes.numel()));
      } else {
        works.push_back(post(&c10d::Backend::recv, x.bytes, x.peer, 1));
      }
    }
    for (const auto& work : works) wait(*work);
  }

  StorePtr store_;
  int rank_;
  c10::Stream stream_;
  BackendPtr gloo_;
  std::set<std::string> connections_;
  Mark last_;
};

}  // namespace stand_in
