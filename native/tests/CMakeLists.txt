# The Makefile fetches Catch2 2.x into this folder, unless the system has it.
include_directories(SYSTEM ${PROJECT_SOURCE_DIR}/build/catch2/catch2/install/include)

# The runner takes most of Catch2's compile time, so it is neither optimised nor instrumented. It is
# linked last, so that the linker takes the instrumented copy of every inline function.
add_library(test_runner STATIC main.cpp)
target_compile_options(test_runner PRIVATE -O0 -g0 -fno-sanitize=all)

file(GLOB test_sources CONFIGURE_DEPENDS test_*.cpp fuzz_*.cpp)
add_executable(native_tests ${test_sources})
target_link_libraries(native_tests PRIVATE kvxferd_core test_runner)
target_compile_definitions(native_tests PRIVATE CATCH_CONFIG_DISABLE_MATCHERS)
target_precompile_headers(native_tests PRIVATE rig.h)
