add_executable(native_tests main.cpp test_dp.cpp test_mooncake.cpp test_transport.cpp test_gate.cpp test_kernels.cpp
               test_prefix.cpp test_signals.cpp test_tensors.cpp test_transfer.cpp fuzz_engine.cpp
               fuzz_frames.cpp)
target_link_libraries(native_tests PRIVATE kvxferd_core)
