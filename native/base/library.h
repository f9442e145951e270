// A shared library, loaded at run time so that the project builds and runs without it.
#pragma once

#include <dlfcn.h>

#include <stdexcept>
#include <string>
#include <utility>

namespace kvxferd {

// A function of the library that returns a status, in which 0 is success.
template <typename... Args>
struct Call {
  const char* name;
  int (*function)(Args...);

  explicit operator bool() const { return function != nullptr; }
  int operator()(Args... args) const { return function(args...); }
};

// It is never unloaded: the engine uses it too.
class Library {
 public:
  // `remedy` ends the message of every error.
  Library(std::string path, std::string remedy)
      : path_(std::move(path)),
        remedy_(std::move(remedy)),
        handle_(dlopen(path_.c_str(), RTLD_NOW | RTLD_LOCAL)) {
    if (handle_ == nullptr) {
      throw std::runtime_error("cannot load " + path_ + " (" + dlerror() + "): " + remedy_);
    }
  }

  void* find(const char* name) const { return dlsym(handle_, name); }

  // Becomes a Call of whichever signature it initialises.
  struct Symbol {
    const char* name;
    void* address;

    template <typename... Args>
    operator Call<Args...>() const {
      return {name, reinterpret_cast<int (*)(Args...)>(address)};
    }
  };

  Symbol optional(const char* name) const { return {name, find(name)}; }

  Symbol required(const char* name) const {
    const Symbol symbol = optional(name);
    if (symbol.address == nullptr) {
      throw std::runtime_error(path_ + " lacks " + name + ": " + remedy_);
    }
    return symbol;
  }

 private:
  std::string path_;
  std::string remedy_;
  void* handle_;
};

}  // namespace kvxferd
