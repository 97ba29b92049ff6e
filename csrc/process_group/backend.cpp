#include "process_group/backend.h"

#include "kernels/checksum.h"
#include "layout/errors.h"
#include "process_group/messages.h"
#include "process_group/reductions.h"

// A call's arguments are checked when it runs and not when it is issued, so that the other ranks
// can be told of a mistake.
namespace anyshard::backend {
namespace {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using Lists = std::vector<Tensors>;
using c10d::OpType;

// torch.distributed passes lists of one, a relic of processes that had several devices.
template <class Item>
const Item& sole(const std::vector<Item>& items) {
  TORCH_CHECK_VALUE(items.size() == 1, "this call takes one tensor or list from each rank, not ",
                    items.size());
  return items[0];
}

Tensors joined(const Lists& lists) {
  Tensors all;
  for (const Tensors& list : lists) all.insert(all.end(), list.begin(), list.end());
  return all;
}

// A coalesced call runs as one call for each tensor. Each header describes all the tensors, so a
// mismatch in any stops the first call.
template <class Each>
void for_each_of(const Tensors& alike, Each each) {
  uint64_t digest = 0;
  for (const at::Tensor& tensor : alike) {
    digest = mixed(mixed(digest, tensor.numel()), static_cast<uint64_t>(tensor.scalar_type()));
  }
  const std::string settings =
      alike.size() == 1 ? ""
                        : text(alike.size(), " tensors whose sizes and dtypes have the digest ",
                               std::hex, digest);
  for (size_t i = 0; i < std::max<size_t>(alike.size(), 1); ++i) each(i, settings);
}

void gather_into_tensors(Group& group, const Tensors& outputs, const Tensors& inputs) {
  for_each_of(outputs, [&](size_t i, const std::string& settings) {
    Listed::run(group, "dist.all_gather_into_tensor", settings, [&](Listed& call) {
      const Regions received = call.cut(call.write(outputs.at(i)), "the output");
      call.move(Send::kAll, {call.read(inputs.at(i))}, received);
    });
  });
}

// `terms` gives this rank's terms of each rank's result, given how to read one.
template <class Terms>
void reduce_into(Group& group, const char* name, std::string settings, const at::Tensor* result,
                 const c10d::ReduceOp& op, Terms terms) {
  std::optional<Reduction> reduction;
  if (op.op_ == c10d::ReduceOp::AVG) settings += " op=avg";
  Listed::run(group, name, settings, [&](Listed& call) {
    const auto [sent, into] = terms(call, [&](const at::Tensor& x) {
      reduction.emplace(op, x.scalar_type());
      return call.read(reduction->term(x));
    });
    call.reduce_by(reduction->op());
    call.move(Send::kEach, sent, {into});
  });
  if (result != nullptr) reduction->finish(*result, group.size());
}

void reduce_scatter_tensors(Group& group, const Tensors& outputs, const Tensors& inputs,
                            const c10d::ReduceOp& op) {
  for_each_of(inputs, [&](size_t i, const std::string& settings) {
    const at::Tensor* result = i < outputs.size() ? &outputs[i] : nullptr;
    reduce_into(group, "dist.reduce_scatter_tensor", settings, result, op,
                [&](Listed& call, auto read) {
                  const Region into = call.write(outputs.at(i));
                  return std::pair(call.cut(read(inputs.at(i)), "the input"), into);
                });
  });
}

class Backend final : public c10d::Backend {
 public:
  explicit Backend(GroupPtr group)
      : c10d::Backend(static_cast<int>(group->rank()), static_cast<int>(group->size())),
        group_(std::move(group)) {
    init();
  }
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  ~Backend() override { group_->close(); }

  [[nodiscard]] const GroupPtr& group() const { return group_; }

  // NOLINTNEXTLINE(readability-const-return-type): torch declares it so
  [[nodiscard]] const std::string getBackendName() const override { return "anyshard"; }
  c10::intrusive_ptr<Options> getBackendOptions() override {
    return c10::make_intrusive<Options>("anyshard", group_->timeout());
  }
  void setTimeout(std::chrono::milliseconds timeout) override { group_->set_timeout(timeout); }
  void setSequenceNumberForGroup() override {}  // all ranks start at zero
  uint64_t getSequenceNumberForGroup() override { return collectives_; }
  void enableCollectivesTiming() override {}  // as on Gloo, there are no device events to enable
  void abort() override { group_->close(); }
  // The other ranks may need this one for calls that it never waited for.
  void shutdown() override {
    group_->await_pending();
    group_->close();
  }

  // A DeviceMesh splits the default group, if that is bound to a GPU.
  [[nodiscard]] bool supportsSplitting() const override { return true; }
  c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                          const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<Options>& options) override {
    const auto own = std::ranges::find(ranks, rank_);
    if (own == ranks.end()) return nullptr;
    return create_backend(store, own - ranks.begin(), std::ssize(ranks), options->timeout);
  }
  c10::intrusive_ptr<c10d::Backend> merge(const c10::intrusive_ptr<c10d::Store>& store,
                                          const c10::intrusive_ptr<Options>& options,
                                          const int& rank, const int& size) override {
    return create_backend(store, rank, size, options->timeout);
  }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    const auto body = [tensors, root = options.rootRank](Group& group) {
      Listed::run(group, "dist.broadcast", "", [&](Listed& call) {
        call.set_root(root);
        call.compare_shapes();
        const bool sends = call.rank() == root;
        const Region whole = sends ? call.read(sole(tensors)) : call.write(sole(tensors));
        call.move(Send::kAll, {sends ? whole : call.nothing()}, call.only(root, whole));
      });
    };
    return run({OpType::BROADCAST, "anyshard:broadcast"}, options, tensors, tensors, body);
  }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    if (tensors.size() == 1 && tensors[0].is_sparse()) return allreduce_sparse(tensors, options);
    const auto body = [tensors, op = options.reduceOp](Group& group) {
      if (tensors.size() > 1) {
        Listed::run(group, "dist.all_reduce", "", [&](Listed&) { sole(tensors); });
      }
      all_reduce(group, "dist.all_reduce", tensors, op);
    };
    return run({OpType::ALLREDUCE, "anyshard:all_reduce"}, options, tensors, tensors, body);
  }

  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    const auto body = [tensor = sole(tensors), op = options.reduceOp](Group& group) {
      all_reduce_sparse(group, tensor, op);
    };
    return run({OpType::_ALLREDUCE_SPARSE, "anyshard:sparse_all_reduce"}, options, tensors, tensors,
               body);
  }

  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override {
    const auto body = [tensors, op = options.reduceOp](Group& group) {
      all_reduce(group, "dist.all_reduce_coalesced", tensors, op);
    };
    return run({OpType::ALLREDUCE_COALESCED, "anyshard:all_reduce"}, options, tensors, tensors,
               body);
  }

  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    const auto body = [tensors, options](Group& group) {
      const bool is_root = group.rank() == options.rootRank;
      reduce_into(group, "dist.reduce", "", is_root ? tensors.data() : nullptr, options.reduceOp,
                  [&](Listed& call, auto read) {
                    call.set_root(options.rootRank);
                    call.compare_shapes();
                    const std::optional into =
                        is_root ? std::optional(call.write(sole(tensors))) : std::nullopt;
                    const Regions sent = call.only(options.rootRank, read(sole(tensors)));
                    return std::pair(sent, into.value_or(call.nothing()));
                  });
    };
    return run({OpType::REDUCE, "anyshard:reduce"}, options, tensors, tensors, body);
  }

  WorkPtr allgather(Lists& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override {
    const auto body = [outputs, inputs](Group& group) {
      Listed::run(group, "dist.all_gather", "", [&](Listed& call) {
        const Regions received = call.write(sole(outputs), "the list of outputs");
        call.move(Send::kAll, {call.read(sole(inputs))}, received);
      });
    };
    return run({OpType::ALLGATHER, "anyshard:all_gather"}, options, inputs, joined(outputs), body);
  }

  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override {
    Tensors outputs{output}, inputs{input};
    return allgather_into_tensor_coalesced(outputs, inputs, options);
  }

  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override {
    const auto body = [outputs, inputs](Group& group) {
      gather_into_tensors(group, outputs, inputs);
    };
    return run({OpType::_ALLGATHER_BASE, "anyshard:all_gather"}, options, inputs, outputs, body);
  }

  // Here `outputs` has a list for each rank.
  WorkPtr allgather_coalesced(Lists& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& options) override {
    const auto body = [outputs, inputs](Group& group) {
      for (size_t i = 0; i < std::max<size_t>(inputs.size(), 1); ++i) {
        Listed::run(
            group, "dist.all_gather_coalesced", text(inputs.size(), " tensors"), [&](Listed& call) {
              Tensors from_each;
              for (const Tensors& list : outputs) {
                TORCH_CHECK_VALUE(list.size() == inputs.size(),
                                  "each list of outputs needs a tensor ", "for each of the ",
                                  inputs.size(), " inputs, but one has ", list.size());
                from_each.push_back(list.at(i));
              }
              const Regions received = call.write(from_each, "the list of lists of outputs");
              call.move(Send::kAll, {call.read(inputs.at(i))}, received);
            });
      }
    };
    return run({OpType::ALLGATHER_COALESCED, "anyshard:all_gather"}, options, inputs,
               joined(outputs), body);
  }

  WorkPtr gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions& options) override {
    const auto body = [outputs, inputs, root = options.rootRank](Group& group) {
      Listed::run(group, "dist.gather", "", [&](Listed& call) {
        call.set_root(root);
        Regions received;
        if (call.rank() == root) received = call.write(sole(outputs), "gather_list");
        const Regions sent = call.only(root, call.read(sole(inputs)));
        received.resize(call.ranks(), call.nothing());
        call.move(Send::kEach, sent, received);
      });
    };
    return run({OpType::GATHER, "anyshard:gather"}, options, inputs, joined(outputs), body);
  }

  WorkPtr scatter(Tensors& outputs, Lists& inputs, const c10d::ScatterOptions& options) override {
    const auto body = [outputs, inputs, root = options.rootRank](Group& group) {
      Listed::run(group, "dist.scatter", "", [&](Listed& call) {
        call.set_root(root);
        const Regions received = call.only(root, call.write(sole(outputs)));
        call.move(Send::kEach,
                  call.rank() == root ? call.read(sole(inputs), "scatter_list") : Regions(),
                  received);
      });
    };
    return run({OpType::SCATTER, "anyshard:scatter"}, options, joined(inputs), outputs, body);
  }

  WorkPtr reduce_scatter(Tensors& outputs, Lists& inputs,
                         const c10d::ReduceScatterOptions& options) override {
    const auto body = [outputs, inputs, op = options.reduceOp](Group& group) {
      reduce_into(group, "dist.reduce_scatter", "", outputs.data(), op,
                  [&](Listed& call, auto read) {
                    const Region into = call.write(sole(outputs));
                    call.check_count(sole(inputs).size(), "input_list");
                    Regions sent;
                    for (const at::Tensor& input : inputs[0]) sent.push_back(read(input));
                    return std::pair(sent, into);
                  });
    };
    return run({OpType::REDUCE_SCATTER, "anyshard:reduce_scatter"}, options, joined(inputs),
               outputs, body);
  }

  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    Tensors outputs{output}, inputs{input};
    return reduce_scatter_tensor_coalesced(outputs, inputs, options);
  }

  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override {
    const auto body = [outputs, inputs, op = options.reduceOp](Group& group) {
      reduce_scatter_tensors(group, outputs, inputs, op);
    };
    return run({OpType::_REDUCE_SCATTER_BASE, "anyshard:reduce_scatter"}, options, inputs, outputs,
               body);
  }

  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, Sizes& output_lengths,
                        Sizes& input_lengths, const c10d::AllToAllOptions& options) override {
    const auto body = [output, input, output_lengths, input_lengths](Group& group) {
      Listed::run(group, "dist.all_to_all_single", "", [&](Listed& call) {
        const auto cut = [&](const Region& whole, const char* what, const Sizes& lengths) {
          const int64_t rows = whole.tensor->dim() > 0 ? whole.tensor->size(0) : 1;
          return call.cut(whole, what,
                          lengths.empty() ? Sizes(call.ranks(), rows / call.ranks()) : lengths);
        };
        const Regions received = cut(call.write(output), "the output", output_lengths);
        call.move(Send::kEach, cut(call.read(input), "the input", input_lengths), received);
      });
    };
    return run({OpType::ALLTOALL_BASE, "anyshard:all_to_all"}, options, {input}, {output}, body);
  }

  WorkPtr alltoall(Tensors& outputs, Tensors& inputs,
                   const c10d::AllToAllOptions& options) override {
    const auto body = [outputs, inputs](Group& group) {
      Listed::run(group, "dist.all_to_all", "", [&](Listed& call) {
        const Regions received = call.write(outputs, "the list of outputs");
        call.move(Send::kEach, call.read(inputs, "the list of inputs"), received);
      });
    };
    return run({OpType::ALLTOALL, "anyshard:all_to_all"}, options, inputs, outputs, body);
  }

  WorkPtr barrier(const c10d::BarrierOptions& options) override {
    const auto body = [](Group& group) {
      Listed::run(group, "dist.barrier", "", [&](Listed& call) {
        const Region none = call.read(at::empty({0}, at::kByte));
        call.move(Send::kAll, {none}, Regions(call.ranks(), none));
      });
    };
    return run({OpType::BARRIER, "anyshard:barrier"}, options, {}, {}, body);
  }

  WorkPtr send(Tensors& tensors, int to, int tag) override {
    return backend::send(group_, tensors, to, tag);
  }
  WorkPtr recv(Tensors& tensors, int from, int tag) override {
    return receive(group_, tensors, from, tag);
  }
  WorkPtr recvAnysource(Tensors& tensors, int tag) override {
    return receive(group_, tensors, std::nullopt, tag);
  }

 private:
  template <class CallOptions>
  WorkPtr run(Kind kind, const CallOptions& options, const Tensors& inputs, Tensors outputs,
              std::function<void(Group&)> body) {
    return start(c10::make_intrusive<Work>(group_, kind, inputs, std::move(outputs)),
                 options.asyncOp, options.timeout, std::move(body));
  }

  WorkPtr start(c10::intrusive_ptr<Work> work, bool async, std::chrono::milliseconds timeout,
                std::function<void(Group&)> body) {
    ++collectives_;
    Group& group = *group_;
    group.next_call();
    auto job = [&group, work, timeout, body = std::move(body)] {
      std::exception_ptr error;
      if (timeout > kNoTimeout) group.call_timeout = timeout;
      try {
        const c10::InferenceMode writes_any_tensor;
        body(group);
      } catch (...) {
        error = std::current_exception();
      }
      group.call_timeout.reset();
      // Calls that the future's callbacks make run straight after this one. So do those of
      // callbacks that are added after the future has ended, which keeps their order the same on
      // every rank.
      group.lend_turn([&] { work->end(error); });
    };
    if (async) {
      group.submit(std::move(job), work.get());
    } else {
      group.in_turn(job);
      work->wait(kNoTimeout);
    }
    return work;
  }

  GroupPtr group_;
  std::atomic<uint64_t> collectives_ = 0;
};

}  // namespace

c10::intrusive_ptr<c10d::Backend> make_backend(GroupPtr group) {
  return c10::make_intrusive<Backend>(std::move(group));
}

GroupPtr group_of(c10d::Backend& backend) {
  const auto* ours = dynamic_cast<Backend*>(&backend);
  return ours != nullptr ? ours->group() : nullptr;
}

}  // namespace anyshard::backend
