// What ProcessGroupNCCL adds to NCCL: which communicator and which stream each call gets.
#pragma once

#include <ATen/ops/view_as_real.h>
#include <c10/core/StreamGuard.h>

#include "communicator.h"

namespace stand_in {

using Tensors = std::vector<at::Tensor>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

class Work final : public c10d::Work {
 public:
  Work(c10::Stream stream, Tensors results, bool blocks_host)
      : stream_(stream),
        end_(Queue::of(stream).end()),
        results_(std::move(results)),
        blocks_host_(blocks_host),
        future_(c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(),
                                                         std::vector{stream.device()})) {
    const c10::StreamGuard on(stream);
    future_->markCompleted(results_);
  }

  bool isCompleted() override { return end_.is_reached(); }
  void synchronize() override { current_queue(stream_.device()).follow(end_); }
  bool wait(Timeout timeout) override {
    synchronize();
    if (blocks_host_ || timeout != kNoTimeout) host_wait(current_queue(stream_.device()).end());
    return true;
  }
  Tensors result() override { return results_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future_; }

 private:
  c10::Stream stream_;
  Mark end_;
  Tensors results_;
  bool blocks_host_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

// It rounds after each step, and its maximum and minimum drop NaN.
inline void reduce_as_nccl(const at::Tensor& total, Tensors terms, c10d::ReduceOp op) {
  using Op = c10d::ReduceOp;
  if (op == Op::AVG && total.is_floating_point()) {
    for (const at::Tensor& term : terms) term.div_(std::ssize(terms));
  }
  at::Tensor result = terms.back();
  for (const at::Tensor& term : c10::ArrayRef(terms).slice(0, terms.size() - 1)) {
    result = op == Op::MAX       ? result.fmax(term)
             : op == Op::MIN     ? result.fmin(term)
             : op == Op::PRODUCT ? result.mul(term)
                                 : result.add(term);
  }
  const bool divides = op == Op::AVG && !total.is_floating_point();
  total.copy_(divides ? result.div(std::ssize(terms), "trunc") : result);
}

class ProcessGroup final : public c10d::Backend {
 public:
  ProcessGroup(StorePtr store, int rank, int size, Timeout timeout)
      : Backend(rank, size),
        store_(std::move(store)),
        options_(c10::make_intrusive<Options>("nccl", timeout)) {}

  const std::string getBackendName() const override { return "nccl"; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }
  void setTimeout(Timeout timeout) override { options_->timeout = timeout; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return 0; }

  // Single sends and receives then use the group's own communicator, and its one stream.
  void eagerConnectSingleDevice(at::Device device) override {
    of_all(device);
    is_eager_ = true;
  }

  void shutdown() override {
    for (const auto& [key, communicator] : communicators_) communicator->last().await();
    communicators_.clear();
  }
  void abort() override { communicators_.clear(); }

  bool supportsCoalescing() const override { return true; }
  void startCoalescing() override { is_coalescing_ = true; }
  WorkPtr endCoalescing() override {
    is_coalescing_ = false;
    return used_.empty() ? nullptr : launch("coalesced", of_all(used_[0].device()), is_async_);
  }

  WorkPtr broadcast(Tensors& x, const c10d::BroadcastOptions& options) override {
    add_broadcast(x[0], x[0], static_cast<int>(options.rootRank));
    return collective("broadcast", options.asyncOp, x);
  }

  WorkPtr allreduce(Tensors& x, const c10d::AllreduceOptions& options) override {
    add_reduction("all_reduce", x[0], Tensors(size_, x[0]), options.reduceOp);
    return collective("all_reduce", options.asyncOp, x);
  }

  WorkPtr allreduce_coalesced(Tensors& xs,
                              const c10d::AllreduceCoalescedOptions& options) override {
    for (const at::Tensor& x : xs)
      add_reduction("all_reduce", x, Tensors(size_, x), options.reduceOp);
    return collective("allreduce_coalesced", options.asyncOp, xs);
  }

  WorkPtr reduce(Tensors& x, const c10d::ReduceOptions& options) override {
    add_reduce(x[0], x[0], static_cast<int>(options.rootRank), options.reduceOp);
    return collective("reduce", options.asyncOp, x);
  }

  WorkPtr _allgather_base(at::Tensor& whole, at::Tensor& x,
                          const c10d::AllgatherOptions& options) override {
    TORCH_CHECK_TYPE(whole.dtype() == x.dtype(), "output tensor must have the same type as input");
    TORCH_CHECK_VALUE(whole.numel() == size_ * x.numel(),
                      "output tensor size must be equal to world_size times input tensor size");
    add("all_gather", Tensors(size_, x), whole.view({size_, x.numel()}).unbind());
    return collective("_all_gather_base", options.asyncOp, {whole});
  }

  // Uneven pieces are a broadcast from each rank.
  WorkPtr allgather(std::vector<Tensors>& lists, Tensors& x,
                    const c10d::AllgatherOptions& options) override {
    const Tensors& pieces = lists[0];
    if (are_alike(pieces)) {
      add("all_gather", Tensors(size_, x[0]), pieces);
      return collective("all_gather", options.asyncOp, pieces);
    }
    for (int root = 0; root < size_; ++root) add_broadcast(pieces[root], x[0], root);
    return collective("coalesced", options.asyncOp, pieces);
  }

  WorkPtr _reduce_scatter_base(at::Tensor& total, at::Tensor& x,
                               const c10d::ReduceScatterOptions& options) override {
    TORCH_CHECK_VALUE(x.numel() == size_ * total.numel(),
                      "input tensor must be the same size as output size times world size");
    add_reduction("reduce_scatter", total, x.view({size_, total.numel()}).unbind(),
                  options.reduceOp);
    return collective("_reduce_scatter_base", options.asyncOp, {total});
  }

  // Uneven pieces are a reduction to each rank.
  WorkPtr reduce_scatter(Tensors& total, std::vector<Tensors>& lists,
                         const c10d::ReduceScatterOptions& options) override {
    const Tensors& terms = lists[0];
    if (are_alike(terms)) {
      add_reduction("reduce_scatter", total[0], terms, options.reduceOp);
      return collective("reduce_scatter", options.asyncOp, total);
    }
    for (int root = 0; root < size_; ++root)
      add_reduce(total[0], terms[root], root, options.reduceOp);
    return collective("coalesced", options.asyncOp, total);
  }

  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& received,
                        std::vector<int64_t>& sent, const c10d::AllToAllOptions& options) override {
    const auto cut = [&](const at::Tensor& x, at::IntArrayRef sizes) {
      return sizes.empty() ? x.tensor_split(size_) : x.split_with_sizes(sizes);
    };
    add(kMessage, cut(input, sent), cut(output, received));
    return collective("all_to_all", options.asyncOp, {output});
  }

  WorkPtr alltoall(Tensors& outputs, Tensors& inputs,
                   const c10d::AllToAllOptions& options) override {
    add(kMessage, inputs, outputs);
    return collective("all_to_all", options.asyncOp, outputs);
  }

  WorkPtr gather(std::vector<Tensors>& lists, Tensors& x,
                 const c10d::GatherOptions& options) override {
    add_message(true, static_cast<int>(options.rootRank), kMessage, x[0]);
    const Tensors pieces = options.rootRank == rank_ ? lists[0] : Tensors();
    for (int i = 0; i < std::ssize(pieces); ++i) add_message(false, i, kMessage, pieces[i]);
    return collective("gather", options.asyncOp, pieces);
  }

  WorkPtr scatter(Tensors& x, std::vector<Tensors>& lists,
                  const c10d::ScatterOptions& options) override {
    const Tensors pieces = options.rootRank == rank_ ? lists[0] : Tensors();
    for (int i = 0; i < std::ssize(pieces); ++i) add_message(true, i, kMessage, pieces[i]);
    add_message(false, static_cast<int>(options.rootRank), kMessage, x[0]);
    return collective("scatter", options.asyncOp, x);
  }

  // With no device given and none used so far, it guesses one from the rank.
  WorkPtr barrier(const c10d::BarrierOptions& options) override {
    const auto guess = static_cast<c10::DeviceIndex>(options.device_ids.empty()
                                                         ? first_device_.value_or(rank_ % kDevices)
                                                         : options.device_ids[0]);
    const at::Tensor x = at::zeros({1}, at::Device(kType, guess));
    add_reduction("all_reduce", x, Tensors(size_, x), c10d::ReduceOp::SUM);
    return launch("all_reduce_barrier", of_all(x.device()), true, /*blocks_host=*/true);
  }

  // Tags are ignored.
  WorkPtr send(Tensors& x, int peer, int /*tag*/) override { return message(true, peer, x[0]); }
  WorkPtr recv(Tensors& x, int peer, int /*tag*/) override { return message(false, peer, x[0]); }

 private:
  static constexpr const char* kMessage = "message";

  static bool are_alike(const Tensors& xs) {
    return std::ranges::all_of(xs, [&](const at::Tensor& x) { return x.sizes() == xs[0].sizes(); });
  }

  // A refused call leaves nothing behind for the next.
  template <class... Words>
  void require(bool holds, const Words&... words) {
    if (holds) return;
    batch_ = {};
    used_.clear();
    TORCH_CHECK_VALUE(false, words...);
  }

  // Its elements in the order of memory, as a kernel sees them.
  at::Tensor use(const at::Tensor& x) {
    using enum at::ScalarType;
    static const std::set known{Char,  Byte,   Bool,     Int,           Long,       Half,
                                Float, Double, BFloat16, Float8_e4m3fn, Float8_e5m2};
    require(x.device().type() == kType && !x.is_sparse(), "Tensors must be CUDA and dense");
    require(x.is_contiguous(x.suggest_memory_format()), "Tensors must be contiguous");
    require(known.contains(c10::toRealValueType(x.scalar_type())),
            "Input tensor data type is not supported for NCCL process group: ", x.scalar_type());
    require(used_.empty() || used_[0].device() == x.device(), "Tensors must be on the same device");
    before_writing(used_.emplace_back(x));
    const AsKernel as_kernel;
    const at::Tensor flat = as_on_device(x).as_strided({x.numel()}, {1});
    return flat.is_complex() ? at::view_as_real(flat).flatten() : flat;
  }

  // `x` is a tensor of the device, or scratch memory of the launch's own.
  void add_message(bool sends, int peer, const std::string& label, const at::Tensor& x,
                   bool is_scratch = false) {
    const at::Tensor values = is_scratch ? x : use(x);
    const AsKernel as_kernel;
    (sends ? batch_.sent : batch_.received).push_back({peer, label, values.view(at::kByte)});
    if (peer == (is_alone_ ? -1 : rank_)) return;
    const int own = is_alone_ ? 1 - peer : rank_;
    batch_.connections.insert(c10::str(label == kMessage ? "send" : "collective", " from ",
                                       sends ? own : peer, " to ", sends ? peer : own));
  }

  // Every pair of ranks has a message, if only an empty one, so that all compare their launches.
  void add(const std::string& label, const Tensors& sent, const Tensors& received) {
    for (int peer = 0; peer < size_; ++peer) {
      add_message(true, peer, label, sent[peer]);
      add_message(false, peer, label, received[peer]);
    }
  }

  static at::Tensor nothing_like(const at::Tensor& x) { return x.new_empty({0}); }

  void add_broadcast(const at::Tensor& to, const at::Tensor& from, int root) {
    Tensors received(size_, nothing_like(to));
    received[root] = to;
    add(c10::str("broadcast from ", root), Tensors(size_, root == rank_ ? from : nothing_like(to)),
        received);
  }

  void add_reduce(const at::Tensor& total, const at::Tensor& x, int root,
                  const c10d::ReduceOp& op) {
    Tensors terms(size_, nothing_like(x));
    terms[root] = x;
    add_reduction(c10::str("reduce to ", root), root == rank_ ? total : nothing_like(x), terms, op);
  }

  void add_reduction(const std::string& name, const at::Tensor& total, const Tensors& terms,
                     const c10d::ReduceOp& op) {
    require(op.op_ <= c10d::ReduceOp::MAX, "Cannot use this ReduceOp with NCCL");
    const std::string label = c10::str(name, " by ", int{op.op_}, " in ", total.scalar_type());
    const at::Tensor result = use(total);
    const AsKernel as_kernel;
    Tensors arrived;
    for (int peer = 0; peer < size_; ++peer) {
      add_message(true, peer, label, terms[peer]);
      add_message(false, peer, label, arrived.emplace_back(result.new_empty(result.sizes())), true);
    }
    batch_.afterwards.emplace_back([=] { reduce_as_nccl(result, arrived, op); });
  }

  WorkPtr collective(const char* name, bool is_async, Tensors results) {
    is_async_ = is_async;
    results_ = std::move(results);
    return is_coalescing_ ? nullptr : launch(name, of_all(used_[0].device()), is_async);
  }

  // In a batch it uses the communicator of all ranks. Alone it uses one of the pair's own, with one
  // stream for both directions.
  WorkPtr message(bool sends, int peer, const at::Tensor& x) {
    const char* name = sends ? "send" : "recv";
    if (is_coalescing_ || is_eager_ || peer == rank_) {
      add_message(sends, peer, kMessage, x);
      return collective(name, true, {x});
    }
    const int own = rank_ < peer ? 0 : 1;
    const std::string key = c10::str(std::min(rank_, peer), ":", std::max(rank_, peer));
    Communicator& pair = communicator(key, key, own, 2, x.device());
    require(pair.stream().device() == x.device(), "this pair's communicator is on another device");
    is_alone_ = true;
    add_message(sends, 1 - own, kMessage, x);
    is_alone_ = false;
    results_ = {x};
    return launch(name, pair, true);
  }

  // There is one for each device that this rank has used, and all ranks count them alike.
  Communicator& of_all(c10::Device device) {
    const std::string key = device.str();
    if (!communicators_.contains(key)) ++count_;
    return communicator(key, std::to_string(count_), rank_, size_, device);
  }

  Communicator& communicator(const std::string& key, const std::string& name, int rank, int size,
                             c10::Device device) {
    require(!bound_device_id_ || *bound_device_id_ == device,
            "Attempt to perform collective on tensor not on device passed to init_process_group");
    if (!first_device_) first_device_ = device.index();
    if (!communicators_.contains(key)) {
      auto store = c10::make_intrusive<c10d::PrefixStore>(name, store_);
      communicators_[key] =
          std::make_shared<Communicator>(std::move(store), rank, size, device, options_->timeout);
    }
    return *communicators_[key];
  }

  // A synchronous call runs on the current stream, and gives no work.
  WorkPtr launch(const char* name, Communicator& communicator, bool is_async,
                 bool blocks_host = false) {
    RECORD_USER_SCOPE(c10::str("nccl:", name));
    const Tensors used = std::exchange(used_, {});
    Tensors results = std::exchange(results_, {});
    const c10::Stream current = current_stream(used[0].device());
    const c10::Stream stream = is_async ? communicator.stream() : current;
    Queue::of(stream).follow(current_queue(current.device()).end());
    communicator.launch(std::exchange(batch_, {}), stream, options_->timeout);
    if (!is_async) return nullptr;
    for (const at::Tensor& x : used) {
      DeviceMemory::instance().recordStream(x.storage().data_ptr(), stream);
    }
    return c10::make_intrusive<Work>(stream, std::move(results), blocks_host);
  }

  StorePtr store_;
  c10::intrusive_ptr<Options> options_;
  std::map<std::string, std::shared_ptr<Communicator>> communicators_;
  int count_ = 0;
  std::optional<c10::DeviceIndex> first_device_;
  bool is_eager_ = false;

  // The launch that is being put together.
  Batch batch_;
  Tensors used_, results_;
  bool is_coalescing_ = false, is_async_ = false, is_alone_ = false;
};

}  // namespace stand_in
