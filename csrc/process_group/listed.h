// The backend's collectives in which the caller has made room for what arrives. Each rank lists
// how many elements it sends each other rank, and how many it expects from each. One check serves
// for all of them: the two lists must be each other's transposes.
#pragma once

#include <deque>

#include "comm/handshake/meeting.h"

namespace anyshard::backend {

// Throws unless the backend can read and write `tensor`.
void check_tensor(const at::Tensor& tensor);

// `tensor` without its dimensions of length 1, in which the ranks' shapes may differ.
at::Tensor squeezed(const at::Tensor& tensor);

using Regions = std::vector<Region>;

class Listed {
 public:
  // Runs one collective. `describe` lists its regions, and must end by calling `move`. If it
  // throws, the other ranks get an error too.
  static void run(Group& group, const char* name, const std::string& settings,
                  c10::function_ref<void(Listed&)> describe);

  [[nodiscard]] int64_t rank() const { return meeting_.rank(); }
  [[nodiscard]] int64_t ranks() const { return meeting_.ranks(); }

  void set_root(int64_t root);
  // The ranks' tensors must then have one shape, and not just as many elements.
  void compare_shapes() { compares_shapes_ = true; }
  // What arrives is then reduced into one region.
  void reduce_by(Op op);

  // These take the call's tensors, which must all have one dtype. They may overlap each other.
  Region read(const at::Tensor& tensor);
  Region write(const at::Tensor& tensor);
  void check_count(size_t count, const char* what) const;
  // One for each rank, from the list that errors call `what`.
  Regions read(const std::vector<at::Tensor>& tensors, const char* what);
  Regions write(const std::vector<at::Tensor>& tensors, const char* what);
  // One for each rank, out of one tensor: of these lengths along its first dimension, or else
  // equal.
  [[nodiscard]] Regions cut(const Region& whole, const char* what, Ints lengths = {}) const;
  // One for each rank, all empty but that of `rank`.
  [[nodiscard]] Regions only(int64_t rank, const Region& region) const;
  [[nodiscard]] Region nothing() const;

  void move(Send::To to, Regions sent, const Regions& received);

 private:
  Listed(Meeting& meeting, Call& call) : meeting_(meeting), call_(call) {}

  void take(const at::Tensor& tensor);
  void separate(Send::To to, Regions& sent, const Regions& received);
  void check_balance(const Send& send) const;

  Meeting& meeting_;
  Call& call_;
  bool compares_shapes_ = false;
  ReduceKernel kernel_ = nullptr;
  std::deque<at::Tensor> held_;
  // Results that cannot be written directly, each with the temporary that is written first.
  std::vector<std::pair<at::Tensor, at::Tensor>> detours_;
};

}  // namespace anyshard::backend
