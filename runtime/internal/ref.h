// Intrusive reference counts for the engine's small objects. They are not atomic: one thread drives meshgrad.
#pragma once

#include <cstddef>
#include <utility>

namespace meshgrad::internal {

// A base for objects held by Ref. They come from free lists, so a warm op never calls malloc.
class RefCounted {
 public:
  RefCounted() = default;
  RefCounted(const RefCounted&) = delete;
  RefCounted& operator=(const RefCounted&) = delete;
  virtual ~RefCounted() = default;

  static void* operator new(std::size_t bytes);
  static void operator delete(void* object, std::size_t bytes);

  long use_count() const { return uses_; }

 private:
  template <class T>
  friend class Ref;
  mutable long uses_ = 0;
};

// A shared pointer to a RefCounted. T may be incomplete wherever the pointer is only copied or dropped.
template <class T>
class Ref {
 public:
  Ref() = default;
  explicit Ref(T* object) : object_(object) { retain(); }
  Ref(const Ref& other) : object_(other.object_) { retain(); }
  Ref(Ref&& other) noexcept : object_(std::exchange(other.object_, nullptr)) {}
  Ref& operator=(Ref other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Ref() {
    if (object_ != nullptr && --object_->uses_ == 0) destroy(object_);
  }

  T* get() const { return static_cast<T*>(const_cast<RefCounted*>(object_)); }
  T* operator->() const { return get(); }
  T& operator*() const { return *get(); }
  explicit operator bool() const { return object_ != nullptr; }
  bool operator==(const Ref&) const = default;

 private:
  void retain() const {
    if (object_ != nullptr) ++object_->uses_;
  }
  // Out of line to keep each drop small.
  [[gnu::noinline]] static void destroy(const RefCounted* object) { delete object; }

  const RefCounted* object_ = nullptr;
};

template <class T, class... Args>
Ref<T> make_ref(Args&&... args) {
  return Ref<T>(new T(std::forward<Args>(args)...));
}

}  // namespace meshgrad::internal
