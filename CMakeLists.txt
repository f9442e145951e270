cmake_minimum_required(VERSION 3.20)
project(kvxferd LANGUAGES CXX)

set(KVXFERD_SANITIZE "" CACHE STRING "Value for -fsanitize=, such as address,undefined or thread")
option(KVXFERD_WERROR "Treat warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

add_compile_options(-Wall -Wextra $<$<BOOL:${KVXFERD_WERROR}>:-Werror>)
if(KVXFERD_SANITIZE)
  # ThreadSanitizer cannot model the fence in Cell::holds, which orders two processes anyway.
  add_compile_options(-fsanitize=${KVXFERD_SANITIZE} -fno-sanitize-recover=all -g
                      -fno-omit-frame-pointer $<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)
  add_link_options(-fsanitize=${KVXFERD_SANITIZE})
endif()

find_package(Threads REQUIRED)
add_library(kvxferd_core STATIC
  native/base/system.cpp
  native/kernels/copy.cpp
  native/kernels/crc32c.cpp
  native/signals/client.cpp
  native/signals/pairing.cpp
  native/signals/readers.cpp
  native/signals/steps.cpp
  native/transfer/inbound.cpp
  native/transfer/link.cpp
  native/transfer/outbound.cpp
  native/transfer/plan.cpp
  native/transfer/receive_lane.cpp
  native/transfer/send_lane.cpp
  native/transfer/worker.cpp)
target_include_directories(kvxferd_core PUBLIC native)
target_link_libraries(kvxferd_core PUBLIC Threads::Threads)

if(SKBUILD)
  set(PYBIND11_FINDPYTHON ON)
  find_package(pybind11 CONFIG REQUIRED)
  pybind11_add_module(_native NO_EXTRAS native/bindings/module.cpp)
  target_link_libraries(_native PRIVATE kvxferd_core)
  install(TARGETS _native DESTINATION kvxferd)
else()
  add_subdirectory(native/tests)
endif()
