// Functions of a library that is not linked, as a machine may lack it.
#pragma once

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace ortbridge::cuda {

// It is never closed.
class SharedLibrary {
 public:
  explicit SharedLibrary(const std::string& path)
      : path_(path), handle_(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) {
    if (handle_ == nullptr) throw std::runtime_error(dlerror());
  }

  // Becomes a pointer to a function of any type.
  struct Symbol {
    void* address;
    template <class Function>
    operator Function*() const {  // NOLINT(google-explicit-constructor)
      return reinterpret_cast<Function*>(address);
    }
  };

  // Null if there is none.
  Symbol find(const std::string& name) const { return {dlsym(handle_, name.c_str())}; }
  Symbol operator[](const std::string& name) const {
    const Symbol symbol = find(name);
    if (symbol.address == nullptr) throw std::runtime_error(path_ + " has no " + name);
    return symbol;
  }

 private:
  std::string path_;
  void* handle_;
};

}  // namespace ortbridge::cuda
