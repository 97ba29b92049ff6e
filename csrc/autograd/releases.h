// All that the C++ does differently for one release of PyTorch or another.
#pragma once

#include <c10/util/intrusive_ptr.h>

#include <memory>

namespace anyshard {

// Up to 2.12 torch holds an autograd node by std::shared_ptr, and from 2.13 by c10::intrusive_ptr.
template <class Node, class... Arguments>
auto make_node(Arguments&&... arguments) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Node>) {
    return c10::make_intrusive<Node>(std::forward<Arguments>(arguments)...);
  } else {
    // deleteNode frees a long chain of nodes without recursion.
    return std::shared_ptr<Node>(new Node(std::forward<Arguments>(arguments)...),
                                 [](Node* node) { deleteNode(node); });
  }
}

template <class To, class From>
To function_cast(From function) {
  return reinterpret_cast<To>(reinterpret_cast<void (*)()>(function));
}

#ifdef Py_PYTHON_H
// The native `Function.apply` takes no keywords in 2.11, and does in later releases. These two
// treat either kind of method as one that does.
inline PyObject* call_method(const PyMethodDef& method, PyObject* self, PyObject* args,
                             PyObject* kwargs) {
  if ((method.ml_flags & METH_KEYWORDS) == 0) return method.ml_meth(self, args);
  return function_cast<PyCFunctionWithKeywords>(method.ml_meth)(self, args, kwargs);
}

template <class Call>
void replace_method(PyMethodDef& method, Call call) {
  method.ml_meth = [](PyObject* self, PyObject* args) { return Call()(self, args, nullptr); };
  if ((method.ml_flags & METH_KEYWORDS) == 0) return;
  method.ml_meth = function_cast<PyCFunction>(+call);
}
#endif

}  // namespace anyshard
