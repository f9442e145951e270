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
  # ThreadSanitizer cannot model the fence in ControlEntry::holds, which orders two processes anyway.
  add_compile_options(-fsanitize=${KVXFERD_SANITIZE} -fno-sanitize-recover=all -O1 -g1
                      -fno-omit-frame-pointer $<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)
  add_link_options(-fsanitize=${KVXFERD_SANITIZE})
endif()

find_package(Threads REQUIRED)
file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS native/*.cpp)
list(FILTER core_sources EXCLUDE REGEX "/native/(bindings|tests)/[^/]*$")
add_library(kvxferd_core STATIC ${core_sources})
target_include_directories(kvxferd_core PUBLIC native)
target_link_libraries(kvxferd_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
target_precompile_headers(kvxferd_core PUBLIC <algorithm> <atomic> <chrono> <condition_variable>
  <deque> <functional> <map> <memory> <mutex> <random> <string> <thread> <unordered_map> <vector>)
add_subdirectory(native/tests EXCLUDE_FROM_ALL)

if(SKBUILD)
  set(PYBIND11_FINDPYTHON ON)
  find_package(pybind11 CONFIG REQUIRED)
  file(GLOB binding_sources CONFIGURE_DEPENDS native/bindings/*.cpp)
  pybind11_add_module(_native NO_EXTRAS ${binding_sources})
  target_link_libraries(_native PRIVATE kvxferd_core)
  # As one unit, since most of each file's time goes to pybind11's own templates.
  set_target_properties(_native PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0
                        DISABLE_PRECOMPILE_HEADERS ON)
  install(TARGETS _native DESTINATION kvxferd)

  # The type stub. Only a build without isolation can lack the generator, and then goes without.
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import pybind11_stubgen" RESULT_VARIABLE absent
                  ERROR_QUIET)
  if(NOT absent AND NOT CMAKE_CROSSCOMPILING)
    set(stub ${PROJECT_BINARY_DIR}/kvxferd/_native.pyi)
    set(script ${PROJECT_SOURCE_DIR}/native/bindings/stub.py)
    add_custom_command(OUTPUT ${stub} COMMAND ${Python_EXECUTABLE} ${script} $<TARGET_FILE:_native>
                       DEPENDS _native ${script})
    add_custom_target(stub ALL DEPENDS ${stub})
    install(FILES ${stub} DESTINATION kvxferd)
  endif()
endif()
