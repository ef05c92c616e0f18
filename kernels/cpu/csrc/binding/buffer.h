// Checked views of Python buffers.
#pragma once

#include <nanobind/nanobind.h>

#include <initializer_list>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "tape.h"

namespace lockstep {

inline void require(bool condition, const char* what) {
  if (!condition) throw std::invalid_argument(what);
}

constexpr int64_t kAny = -1;

// Holds a buffer for as long as it lives. `None` gives an empty one.
class RawBuffer {
 public:
  RawBuffer(nanobind::handle object, int flags) {
    if (!object.is_none() && PyObject_GetBuffer(object.ptr(), &view, flags))
      throw nanobind::python_error();
    Tape::keep(object);
  }
  ~RawBuffer() { PyBuffer_Release(&view); }
  RawBuffer(const RawBuffer&) = delete;
  RawBuffer& operator=(const RawBuffer&) = delete;

  Py_buffer view = {};
};

// A contiguous array of T with the given shape. It must be writable unless T is const.
template <class T>
class Buffer {
 public:
  Buffer(const char* name, nanobind::handle object, std::initializer_list<int64_t> shape)
      : raw_(object, PyBUF_C_CONTIGUOUS | (std::is_const_v<T> ? 0 : PyBUF_WRITABLE)) {
    if (object.is_none()) return;
    bool fits = raw_.view.itemsize == sizeof(T) && raw_.view.ndim == int(shape.size());
    for (size_t axis = 0; fits && axis < shape.size(); ++axis) {
      const int64_t size = raw_.view.shape[axis], wanted = shape.begin()[axis];
      fits = size <= INT32_MAX && (wanted == kAny || wanted == size);
    }
    if (!fits) throw std::invalid_argument(std::string(name) + " has the wrong shape or item size");
  }

  T* data() const { return static_cast<T*>(raw_.view.buf); }
  int size(int axis = 0) const { return raw_.view.obj ? int(raw_.view.shape[axis]) : 0; }
  T& operator[](size_t i) const { return data()[i]; }

 private:
  RawBuffer raw_;
};

}  // namespace lockstep
